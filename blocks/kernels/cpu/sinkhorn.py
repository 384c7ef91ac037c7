"""The kernels for mHC's divisions. Each entry of a block's matrices is one vector, so no sum crosses lanes.

A division can be undone, so the backward pass repeats the forward one and keeps only its divisors.
"""

from typing import Any

from . import rows
from .llvm import inline
from .passes import Kernel
from .rows import after, tokens_at
from .tokens import BLOCK, lanes, softmax, through_softmax
from .vectors import fma


def scratch_size(n: int, rounds: int) -> int:
    """The softmax, the matrix, its gradient and the divisors."""
    return BLOCK * (3 * n * n + 2 * rounds * n)


@inline
def load(block: Any, matrices: Any, tokens: int, entries: int) -> None:
    for lane in range(BLOCK):
        start = min(lane, tokens - 1) * entries  # Spare lanes repeat the last token.
        for entry in range(entries):
            block[entry * BLOCK + lane] = matrices[start + entry]


@inline
def store(matrices: Any, block: Any, tokens: int, entries: int) -> None:
    for lane in range(tokens):
        for entry in range(entries):
            matrices[lane * entries + entry] = block[entry * BLOCK + lane]


@inline
def strides(division: int, n: int) -> tuple[int, int]:
    """From one line to the next, and along a line. Columns come first, and rows take turns with them."""
    return (n, 1) if division % 2 else (1, n)


@inline
def balance(args: Any, logits: Any, tokens: int, scratch: Any) -> Any:
    n = args.entries
    soft, matrix, divisors = scratch, after(scratch, BLOCK * n * n), after(scratch, 3 * BLOCK * n * n)
    load(soft, logits, tokens, n * n)
    for i in range(n):
        softmax(after(soft, i * n * BLOCK), n)
    for entry in range(n * n):
        matrix[lanes(entry)] = soft[lanes(entry)] + args.eps
    one = rows.zeros(matrix, BLOCK) + 1.0
    for division in range(2 * args.rounds - 1):
        across, along = strides(division, n)
        for line in range(n):
            divisor = rows.zeros(matrix, BLOCK) + args.eps
            for index in range(n):
                divisor = divisor + matrix[lanes(line * across + index * along)]
            divisors[lanes(division * n + line)], factor = divisor, one / divisor
            for index in range(n):
                at = lanes(line * across + index * along)
                matrix[at] = matrix[at] * factor
    return soft, matrix, divisors


def sinkhorn(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        entries, scratch = args.entries**2, tokens_at(number, args.scratch, begin * args.scratch_size)
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            tokens = min(BLOCK, args.tokens - first)
            _, matrix, _ = balance(args, tokens_at(number, args.logits, first * entries), tokens, scratch)
            store(tokens_at(number, args.matrix, first * entries), matrix, tokens, entries)

    return kernel


def sinkhorn_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, scratch = args.entries, tokens_at(number, args.scratch, begin * args.scratch_size)
        grad, one = after(scratch, 2 * BLOCK * n * n), rows.zeros(scratch, BLOCK) + 1.0
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            tokens = min(BLOCK, args.tokens - first)
            soft, matrix, divisors = balance(args, tokens_at(number, args.logits, first * n * n), tokens, scratch)
            load(grad, tokens_at(number, args.grad_matrix, first * n * n), tokens, n * n)
            for division in range(2 * args.rounds - 2, -1, -1):
                across, along = strides(division, n)
                for line in range(n):
                    divisor, mean = divisors[lanes(division * n + line)], rows.zeros(matrix, BLOCK)
                    factor = one / divisor
                    for index in range(n):
                        at = lanes(line * across + index * along)
                        mean = fma(grad[at], matrix[at], mean)
                    for index in range(n):
                        at = lanes(line * across + index * along)
                        grad[at], matrix[at] = (grad[at] - mean) * factor, matrix[at] * divisor
            for i in range(n):
                through_softmax(after(soft, i * n * BLOCK), after(grad, i * n * BLOCK), n)
            store(tokens_at(number, args.grad_logits, first * n * n), grad, tokens, n * n)

    return kernel

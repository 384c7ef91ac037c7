"""How `hc`, `mhc` and `ihc` turn a block's z into pre, post and mix, and the way back.

Each entry of a block is one vector, so no sum crosses lanes. The way back turns the coefficients' gradients into z's,
in place, and returns the factor by which the streams' own rms acts.
"""

from typing import Any, NamedTuple

from ..simd import rows
from ..simd.llvm import inline
from ..simd.rows import after
from ..simd.vectors import fma, sigmoid, sqrt, total
from .tokens import BLOCK, dot, lanes, softmax, through_softmax


class Layout(NamedTuple):
    """pre_i is entry i * step, post_i is entry post + i * step, and mix_ij is entry mix + i * row + j."""

    entries: int
    step: int
    post: int
    mix: int
    row: int


class Block(NamedTuple):
    """Rows of entries, and of whatever else a design keeps for its way back."""

    z: Any
    values: Any
    grad: Any
    kept: Any


def scratch_size(n: int, rounds: int) -> int:
    """Three rows of entries, and mHC's rstd, softmax, divisors and undone matrix."""
    return BLOCK * (3 * n * (n + 2) + 1 + 2 * n * n + 2 * rounds * n)


@inline
def hc_layout(n: int) -> Layout:
    return Layout(entries=n * (n + 2), step=n + 2, post=n + 1, mix=1, row=n + 2)


@inline
def hc_part(entry: int, n: int) -> int:
    return 1 if entry % (n + 2) == n + 1 else 0


@inline
def hc_forward(args: Any, block: Block, streams: Any, tokens: int, bias: Any, scale: Any, entries: int) -> None:
    n = args.entries
    for entry in range(entries):
        tanh = block.z[lanes(entry)] = fma(sigmoid(block.z[lanes(entry)] * 2.0), 2.0, -1.0)
        block.values[lanes(entry)] = fma(tanh, scale[hc_part(entry, n)], bias[entry])


@inline
def hc_backward(args: Any, block: Block, scale: Any, bias_sums: Any, scale_sums: Any, entries: int) -> Any:
    n = args.entries
    for entry in range(entries):
        tanh, grad, part = block.z[lanes(entry)], block.grad[lanes(entry)], hc_part(entry, n)
        bias_sums[entry] = total(grad)
        scale_sums[part] += total(grad * tanh)
        block.grad[lanes(entry)] = grad * scale[part] * fma(tanh, tanh * -1.0, 1.0)
    return rows.zeros(block.z, BLOCK)


@inline
def mhc_layout(n: int) -> Layout:
    return Layout(entries=n * (n + 2), step=1, post=n, mix=2 * n, row=n)


@inline
def ihc_layout(n: int) -> Layout:
    return Layout(entries=2 * n, step=1, post=n, mix=0, row=0)


@inline
def ihc_forward(args: Any, block: Block, streams: Any, tokens: int, bias: Any, scale: Any, entries: int) -> None:
    """pre and post. Any further entries are left as logits."""
    n, length, (z, values, _, kept) = args.entries, args.entries * args.width, block
    for lane in range(BLOCK):
        flat = after(streams, min(lane, tokens - 1) * length)
        kept[lane] = dot(flat, flat, length)
    rstd = kept[lanes(0)] = (rows.zeros(z, BLOCK) + 1.0) / sqrt(kept[lanes(0)] * (1 / length) + args.eps)
    for entry in range(entries):
        z[lanes(entry)] = z[lanes(entry)] * rstd
        values[lanes(entry)] = fma(z[lanes(entry)], scale[min(entry // n, 2)], bias[entry])
    for i in range(n):
        values[lanes(i)] = sigmoid(values[lanes(i)]) + args.floor
        values[lanes(n + i)] = sigmoid(values[lanes(n + i)]) * 2.0


@inline
def ihc_backward(args: Any, block: Block, scale: Any, bias_sums: Any, scale_sums: Any, entries: int) -> Any:
    n, (z, values, grad, kept) = args.entries, block
    for i in range(n):
        pre, post = values[lanes(i)] - args.floor, values[lanes(n + i)]
        grad[lanes(i)] = grad[lanes(i)] * pre * fma(pre, -1.0, 1.0)
        grad[lanes(n + i)] = grad[lanes(n + i)] * post * fma(post, -0.5, 1.0)
    rstd, along = kept[lanes(0)], rows.zeros(z, BLOCK)
    for entry in range(entries):
        at, part = lanes(entry), min(entry // n, 2)
        bias_sums[entry] = total(grad[at])
        scale_sums[part] += total(grad[at] * z[at])
        along = fma(grad[at] * z[at], scale[part], along)
        grad[at] = grad[at] * scale[part] * rstd
    return along * rstd * rstd * (-1 / (n * args.width))


@inline
def mhc_forward(args: Any, block: Block, streams: Any, tokens: int, bias: Any, scale: Any, entries: int) -> None:
    ihc_forward(args, block, streams, tokens, bias, scale, entries)
    n, (_, values, _, kept) = args.entries, block
    sinkhorn(args, n, after(values, 2 * n * BLOCK), after(kept, BLOCK))


@inline
def mhc_backward(args: Any, block: Block, scale: Any, bias_sums: Any, scale_sums: Any, entries: int) -> Any:
    n, (_, values, grad, kept) = args.entries, block
    through_sinkhorn(args, n, after(values, 2 * n * BLOCK), after(grad, 2 * n * BLOCK), after(kept, BLOCK))
    return ihc_backward(args, block, scale, bias_sums, scale_sums, entries)


@inline
def strides(division: int, n: int) -> tuple[int, int]:
    """From one line to the next, and along a line. Columns come first, and rows take turns with them."""
    return (n, 1) if division & 1 else (1, n)


@inline
def sinkhorn(args: Any, n: int, matrix: Any, kept: Any) -> None:
    zero = rows.zeros(matrix, BLOCK)
    divisors = after(kept, n * n * BLOCK)
    for i in range(n):
        softmax(after(matrix, i * n * BLOCK), n)
    for entry in range(n * n):
        kept[lanes(entry)] = matrix[lanes(entry)]
        matrix[lanes(entry)] = matrix[lanes(entry)] + args.floor
    for division in range(2 * args.rounds - 1):
        across, along = strides(division, n)
        for line in range(n):
            divisor = zero + args.floor
            for index in range(n):
                divisor = divisor + matrix[lanes(line * across + index * along)]
            divisors[lanes(division * n + line)], factor = divisor, (zero + 1.0) / divisor
            for index in range(n):
                at = lanes(line * across + index * along)
                matrix[at] = matrix[at] * factor


@inline
def through_sinkhorn(args: Any, n: int, matrix: Any, grad: Any, kept: Any) -> None:
    """It undoes each division in turn, so only the divisors were kept. It leaves the matrix as it found it."""
    zero = rows.zeros(matrix, BLOCK)
    divisors, undone = after(kept, n * n * BLOCK), after(kept, (n * n + 2 * args.rounds * n) * BLOCK)
    for entry in range(n * n):
        undone[lanes(entry)] = matrix[lanes(entry)]
    for division in range(2 * args.rounds - 2, -1, -1):
        across, along = strides(division, n)
        for line in range(n):
            divisor, mean = divisors[lanes(division * n + line)], zero
            factor = (zero + 1.0) / divisor
            for index in range(n):
                at = lanes(line * across + index * along)
                mean = fma(grad[at], undone[at], mean)
            for index in range(n):
                at = lanes(line * across + index * along)
                grad[at], undone[at] = (grad[at] - mean) * factor, undone[at] * divisor
    for i in range(n):
        through_softmax(after(kept, i * n * BLOCK), after(grad, i * n * BLOCK), n)

"""The kernels for the mean of a token's gated streams: mean_i sigmoid(logits_i) * gain_i * units_i."""

from typing import Any

from ..norm.passes import Kernel, cleared, each_column, padded
from ..simd.llvm import inline
from ..simd.rows import after, features_at, tokens_at
from ..simd.vectors import fma, sigmoid
from .tokens import BLOCK


@inline
def mean_column(at: Any, read: Any, units: Any, logits: Any, gain: Any, n: int, width: int) -> None:
    total = sigmoid(logits[at]) * gain[at] * units[at]
    for start in range(width, n * width, width):
        gate = sigmoid(after(logits, start)[at])
        total = fma(gate * after(gain, start)[at], after(units, start)[at], total)
    read[at] = total * (1 / n)


@inline
def gradient_column(at: Any, inputs: Any, gradients: Any, grad_read: Any, n: int) -> None:
    (units, logits, gain), (grad_units, grad_logits, gain_sums) = inputs, gradients
    gate, unit = sigmoid(logits[at]), units[at]
    gated = grad_read[at] * (1 / n) * gate
    grad_unit = grad_units[at] = gated * gain[at]
    grad_logits[at] = grad_unit * unit * fma(gate, -1.0, 1.0)
    gain_sums[at] = fma(gated, unit, gain_sums[at])


mean_token, stream_gradients = each_column(mean_column), each_column(gradient_column)


def gate(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width, gain = args.entries, args.width, features_at(number, args.gain, 0)
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            read, start = tokens_at(token, args.read, place * width), place * n * width
            units, logits = tokens_at(token, args.units, start), tokens_at(token, args.logits, start)
            mean_token(read, 0, width, (read, units, logits, gain, n, width))

    return kernel


def gate_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width = args.entries, args.width
        for index in range(begin, end):
            sums = cleared(features_at(number, args.gain_sums, index * padded(n * width)), n * width)
            for place in range(index * BLOCK, min((index + 1) * BLOCK, args.tokens)):
                grad_read = tokens_at(token, args.grad_read, place * width)
                for i in range(n):
                    start, gain = (place * n + i) * width, features_at(number, args.gain, i * width)
                    inputs = tokens_at(token, args.units, start), tokens_at(token, args.logits, start), gain
                    own = tokens_at(token, args.grad_units, start), tokens_at(token, args.grad_logits, start)
                    gradients = own[0], own[1], after(sums, i * width)
                    stream_gradients(grad_read, 0, width, (inputs, gradients, grad_read, n))

    return kernel

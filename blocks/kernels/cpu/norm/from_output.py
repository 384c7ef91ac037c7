"""The backward pass that works from the norm's output, for `memory_efficient`.

The normalized token is (y - bias) / weight, and the forward pass has kept its rstd. Rounding y moves that quotient by
up to (|unit| + |bias / weight|) / 2 machine epsilons. The accuracy promises have room for this only in float32 and
float64, and only while no bias is large beside its weight or beside the normalized tokens.
"""

from typing import Any

from ...operators import RSTD_FACTOR
from ..interface import ABSENT, FLOAT32, FLOAT64, Input
from ..simd import rows
from ..simd.llvm import inline
from ..simd.rows import features_at, prefetch, present, span, spill, tokens_at
from ..simd.vectors import deal, fold, full, join
from . import passes
from .passes import CACHED, GROUP, GROUP_LANES, NEARBY, Kernel

MOST_BIAS = 4.0  # In multiples of its weight.
LEAST_WEIGHT, MOST_WEIGHT = 2.0**-40, 2.0**40  # Between them, no output overflows or loses digits to underflow.
GROUP_SUMS = GROUP * 2


@inline
def _all_invertible(weights: Any, biases: Any, width: int) -> bool:
    count = 0
    for column in range(width):
        weight = abs(weights[column]) if present(weights) else 1.0
        bias = abs(biases[column]) if present(biases) else 0.0
        count += (weight >= LEAST_WEIGHT) & (weight <= MOST_WEIGHT) & (bias <= MOST_BIAS * weight)
    return count == width


def _checking(number: str) -> Any:
    absent = f"no_{number}"

    def check(weight: int, bias: int, width: int) -> bool:
        weights, biases, nothing = tokens_at(number, weight, 0), tokens_at(number, bias, 0), tokens_at(absent, 0, 0)
        if weight and bias:
            return _all_invertible(weights, biases, width)
        if weight:
            return _all_invertible(weights, nothing, width)
        return not bias or _all_invertible(nothing, biases, width)

    check.__qualname__ = f"checking_{number}"
    return inline(check)


@inline
def _count_large(rstds: Any, tokens: int, eps: float) -> int:
    count, most = 0, RSTD_FACTOR * (0.75 / eps) ** 0.5  # A normalized token's mean square is 1 - eps * rstd^2.
    for token in range(tokens):
        count += rstds[token] <= most
    return count


@inline
def outweigh_a_bias(dtype: int, rstd: int, tokens: int, eps: float) -> bool:
    """Whether half of the normalized tokens have a size of 1/2 or more. Far smaller ones are lost beside a bias."""
    if dtype == FLOAT32:
        return 2 * _count_large(tokens_at("float32", rstd, 0), tokens, eps) >= tokens
    return 2 * _count_large(tokens_at("float64", rstd, 0), tokens, eps) >= tokens


_check_float32, _check_float64 = _checking("float32"), _checking("float64")


@inline
def gives_the_input_back(x: Input, weight: Input, bias: Input, width: int) -> bool:
    """Whether the output determines the normalized tokens closely enough."""
    if weight.dtype not in (ABSENT, x.dtype) or bias.dtype not in (ABSENT, x.dtype):
        return False
    if x.dtype == FLOAT32:
        return _check_float32(weight.data, bias.data, width)
    return x.dtype == FLOAT64 and _check_float64(weight.data, bias.data, width)


@inline
def products(at: Any, scale: float, shift: float, y: Any, grad_y: Any, weight: Any, bias: Any, ahead: bool) -> Any:
    """The terms of the sums of grad_unit and of grad_unit * unit. The second needs no division."""
    if ahead:
        prefetch(y, at, CACHED)
    grad, scaled_unit = grad_y[at], y[at] - bias[at] if present(bias) else y[at]
    return join(grad * weight[at] if present(weight) else grad, grad * scaled_unit)


@inline
def write_gradients(at: Any, rstd: float, along: Any, inputs: Any, grad_sum: Any, outputs: Any) -> None:
    y, grad_y, weight, bias, ahead = inputs
    if ahead:
        prefetch(grad_y, at, CACHED)
    scaled_unit = y[at] - bias[at] if present(bias) else y[at]
    unit = scaled_unit / weight[at] if present(weight) else scaled_unit
    passes.store_gradients(at, unit, grad_y[at], weight, (1 / RSTD_FACTOR, rstd), along, grad_sum, outputs)


sum_token, write_token = passes.summing(products, 2), passes.each_column(write_gradients)


def backward_from_output(token: str, weight: str, bias: str, grad_sum: str, weight_sums: str, bias_sums: str) -> Kernel:
    """The kernel over blocks of tokens, as `passes.backward` is. Its record's `z` is the output."""

    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        y, carried, width = tokens_at(token, args.z, 0), tokens_at(grad_sum, args.grad_sum, 0), args.width
        parameters = features_at(weight, args.weight, 0), features_at(bias, args.bias, 0)
        ahead = (end - begin) * args.block_size * width > NEARBY
        inputs = y, tokens_at(token, args.grad_y, 0), parameters[0], parameters[1], ahead
        rstds, group = tokens_at(token, args.rstd, 0), passes.group_size(width)
        sums = spill(y, rows.zeros(y, GROUP_LANES))
        for block in range(begin, end):
            outputs = (
                tokens_at(token, args.grad_z, 0),
                passes.cleared(features_at(weight_sums, args.weight_sums, block * passes.padded(width)), width),
                passes.cleared(features_at(bias_sums, args.bias_sums, block * passes.padded(width)), width),
            )
            last = min((block + 1) * args.block_size, args.tokens)
            for first in range(block * args.block_size, last, group):
                tokens = min(group, last - first)
                for index in range(tokens):
                    sums[span(index * 8, 8)] = sum_token((first + index) * width, width, 1.0, 0.0, inputs)
                totals = deal(fold(sums[span(0, GROUP_LANES)], GROUP_SUMS, GROUP_SUMS), 2)
                along_ones = spill(y, totals[0] * (1 / width) if args.center else full(GROUP, 0.0))
                along_unit = spill(y, totals[1] * (1 / width))
                for index in range(tokens):
                    step = rstds[first + index], (along_ones[index], along_unit[index]), inputs, carried, outputs
                    write_token(y, (first + index) * width, width, step)

    return kernel

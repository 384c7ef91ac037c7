"""The CPU kernels: LayerNorm and RMSNorm, forward and backward, for every dtype.

Each token takes two passes: one that sums, and one that writes while the token is still in cache. The backward pass
measures the token again, which costs two more sums and leaves no statistics to store.

A token is read as `deviation = z * scale - shift`, starting from scale 1 and shift 0. Only a token whose squares
overflow, or whose mean is large beside its spread, is summed again with a better scale or shift.

A kernel is built for the names of its tensors' dtypes. The code of an absent one, such as `no_float32`, is
compiled out.
"""

import math
from collections.abc import Callable
from typing import Any

from numba.extending import register_jitable

from . import simd
from .simd import fma, fold, in_lane_order, join, lane, lanes_of, prefetch, present, row_at, single, wide, zeros

Kernel = Callable[[int, int, Any], None]
RUN = 16  # Longer sums drift, so each run of this many vectors is added to a compensated total.
ATTEMPTS = 5  # One to find an overflow, three to find the float nearest the mean, one to measure from there.
# Prefetching a longer token than these would push the current one out of the first-level cache.
PREFETCHED_WIDTH = {"float64": 1024, "float32": 2048, "bfloat16": 4096, "float16": 4096}
inline = register_jitable(forceinline=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)


def each_column(step: Any) -> Any:
    """Turn `step(at, *arguments)` into a loop over a token."""

    def sweep(token: Any, width: int, arguments: Any) -> None:
        body = width - width % lanes_of(token)
        for column in range(0, body, lanes_of(token)):
            step(wide(token, column), *arguments)
        for column in range(body, width):
            step(single(column), *arguments)

    sweep.__qualname__ = f"each_column_{step.__name__}"
    return inline(sweep)


def measuring(terms: Any, count: int) -> Any:
    """Turn `terms(at, scale, shift, z, ...)`, which joins the deviation, its square and more, into statistics."""

    def measure(width: int, eps: float, center: bool, rows: Any) -> Any:
        z, lanes = rows[0], lanes_of(rows[0])
        body = width - width % lanes
        scale, shift = 1.0, 0.0
        for attempt in range(ATTEMPTS):
            total = lost = zeros(eps, count)
            for column in range(body, width):
                total = total + fold(terms(single(column), scale, shift, *rows), count)
            for start in range(0, body, RUN * lanes):
                sums = zeros(z, count)
                for column in range(start, min(start + RUN * lanes, body), lanes):
                    sums = sums + terms(wide(z, column), scale, shift, *rows)
                total, lost = add_compensated(total, lost, fold(sums, count))
            means = total * (1 / width)
            offset = lane(means, 0) if center else 0.0
            variance = lane(means, 1) - offset * offset
            if attempt == 0 and not math.isfinite(variance):
                scale = 2.0**-80 if math.isinf(simd.rounded_like(z, 1e300)) else 2.0**-560
                continue
            nearer = simd.rounded_like(z, shift + offset)
            if offset * offset < variance / 4 or nearer == shift or attempt == ATTEMPTS - 1:
                break
            shift = nearer
        if variance <= 0:  # Only eps is left under the root, and scaled it could underflow.
            scale, shift, variance = 1.0, shift / scale, 0.0
        return scale, shift, offset, 1 / math.sqrt(variance + eps * scale * scale), means

    measure.__qualname__ = f"measuring_{terms.__name__}"
    return inline(measure)


@inline
def add_compensated(total: Any, lost: Any, term: Any) -> Any:
    """Kahan's summation: what rounding lost from the total is added to the next term."""
    term = term + lost
    new_total = total + term
    return new_total, term - (new_total - total)


@inline
def moments(at: Any, scale: float, shift: float, z: Any, x: Any, s: Any) -> Any:
    if present(s):
        z[at] = x[at] + s[at]  # Reading it back rounds the sum as `x + s` does.
    deviation = fma(z[at], scale, -shift)
    return join(deviation, deviation * deviation)


@inline
def write_output(at: Any, statistics: Any, inputs: Any, parameters: Any, y: Any, ahead: int) -> None:
    (scale, shift, offset, rstd, _), (z, x, s), (weight, bias) = statistics, inputs, parameters
    prefetch(x, at, ahead)  # Keeps memory busy with the next token while this one is computed.
    prefetch(s, at, ahead)
    unit = fma(fma(z[at], scale, -shift), rstd, -offset * rstd)
    if present(weight):
        y[at] = fma(unit, weight[at], bias[at]) if present(bias) else unit * weight[at]
    else:
        y[at] = unit + bias[at] if present(bias) else unit


@inline
def gradient_moments(at: Any, scale: float, shift: float, z: Any, grad_y: Any, weight: Any) -> Any:
    deviation = fma(z[at], scale, -shift)
    grad_unit = grad_y[at] * weight[at] if present(weight) else grad_y[at]
    return join(join(deviation, deviation * deviation), join(grad_unit, grad_unit * deviation))


@inline
def write_gradients(
    at: Any, statistics: Any, center: bool, inputs: Any, grad_sum: Any, outputs: Any, ahead: int
) -> None:
    (scale, shift, offset, rstd, means), (z, grad_y, weight) = statistics, inputs
    grad_z, weight_sums, bias_sums = outputs
    prefetch(z, at, ahead)
    prefetch(grad_y, at, ahead)
    along_ones = lane(means, 2) if center else 0.0
    along_unit = (lane(means, 3) - offset * lane(means, 2)) * rstd
    unit, grad = fma(fma(z[at], scale, -shift), rstd, -offset * rstd), grad_y[at]
    grad_unit = grad * weight[at] if present(weight) else grad
    value = fma(unit, -along_unit, grad_unit - along_ones) * rstd * scale
    grad_z[at] = value + grad_sum[at] if present(grad_sum) else value
    slot = in_lane_order(at)
    if present(weight_sums):
        weight_sums[slot] = fma(grad, unit, weight_sums[slot])
    if present(bias_sums):
        bias_sums[slot] = bias_sums[slot] + grad


@inline
def add_up_blocks(at: Any, sums: Any, blocks: int, stride: int, result: Any) -> None:
    slot = in_lane_order(at)
    total = sums[slot]
    lost = total - total
    for block in range(1, blocks):
        total, lost = add_compensated(total, lost, simd.advance(sums, block * stride)[slot])
    result[at] = total


measure_token, measure_token_gradient = measuring(moments, 2), measuring(gradient_moments, 4)
write_token, write_token_gradients = each_column(write_output), each_column(write_gradients)
write_parameter_gradient = each_column(add_up_blocks)


def forward(token: str, residual: str, weight: str, bias: str) -> Kernel:
    """The kernel over tokens."""
    prefetched_width = PREFETCHED_WIDTH[token]

    def kernel(begin: int, end: int, args: Any) -> None:
        width, eps, center = args[0], simd.as_float(args[1]), args[2] != 0
        x_at, s_at, y_at, z_at = args[3], args[4], args[7], args[8]
        parameters = row_at(weight, args[5], 0), row_at(bias, args[6], 0)
        ahead = width if width <= prefetched_width else 0
        for index in range(begin, end):
            at = index * width
            inputs = row_at(token, z_at, at), row_at(token, x_at, at), row_at(residual, s_at, at)
            statistics = measure_token(width, eps, center, inputs)
            write_token(inputs[0], width, (statistics, inputs, parameters, row_at(token, y_at, at), ahead))

    return kernel


def backward(token: str, weight: str, grad_sum: str, weight_sums: str, bias_sums: str) -> Kernel:
    """The kernel over blocks of tokens. Each block has its own rows of sums for the parameters' gradients."""
    prefetched_width = PREFETCHED_WIDTH[token]

    def kernel(begin: int, end: int, args: Any) -> None:
        width, eps, center, tokens, block_size = args[0], simd.as_float(args[1]), args[2] != 0, args[3], args[4]
        z_at, grad_y_at, weight_at, grad_sum_at, grad_z_at = args[5], args[6], args[7], args[8], args[9]
        ahead = width if width <= prefetched_width else 0
        for block in range(begin, end):
            sums = row_at(weight_sums, args[10], block * width), row_at(bias_sums, args[11], block * width)
            simd.clear(sums[0], width)
            simd.clear(sums[1], width)
            for index in range(block * block_size, min((block + 1) * block_size, tokens)):
                at = index * width
                inputs = row_at(token, z_at, at), row_at(token, grad_y_at, at), row_at(weight, weight_at, 0)
                carried, outputs = row_at(grad_sum, grad_sum_at, at), (row_at(token, grad_z_at, at), sums[0], sums[1])
                statistics = measure_token_gradient(width, eps, center, inputs)
                write_token_gradients(inputs[0], width, (statistics, center, inputs, carried, outputs, ahead))

    return kernel


def parameter_gradients(token: str, number: str, parameter: str) -> Kernel:
    """The kernel over groups of columns that adds up the blocks' sums, in one order on any number of threads."""

    def kernel(begin: int, end: int, args: Any) -> None:
        width, blocks = args[0], args[1]
        begin, end = begin * simd.MOST_LANES, min(end * simd.MOST_LANES, width)
        for which in range(2):
            if args[4 + which]:
                sums, result = row_at(number, args[2 + which], begin), row_at(parameter, args[4 + which], begin)
                write_parameter_gradient(row_at(token, 0, 0), end - begin, (sums, blocks, width, result))

    return kernel

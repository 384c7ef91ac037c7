"""The CPU kernels: LayerNorm and RMSNorm, forward and backward, for every dtype.

Each token takes two passes: one that sums, and one that writes while the token is still in cache. The backward pass
measures the token again, which costs two more sums and leaves no statistics to store. Between the passes, a group of
tokens shares the horizontal sums and the root, one token to a lane. No token's numbers depend on its neighbours.

A token is read as `deviation = z * scale - shift`, starting from scale 1 and shift 0. Only a token whose squares
overflow, or whose mean is large beside its spread, is summed again with a better scale or shift. The others are
*plain*. A group of them runs copies of the loops that leave out the scale and shift, and give the same bits.

A kernel is built for the names of its tensors' dtypes. The code of an absent one, such as `no_float32`, is
compiled out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...operators import RSTD_FACTOR
from ..simd import rows
from ..simd.llvm import inline, opaque
from ..simd.rows import features_at, in_lane_order, inside, lanes_of, prefetch, present, span, spill, tokens_at
from ..simd.vectors import deal, fma, fold, full, join, lowest_bit, sqrt, where

Kernel = Callable[[int, int, Any], None]
GROUP = 8  # The most tokens that are measured together.
GROUP_LANES = GROUP * 8  # The length of their sums.
CACHED = 4096  # The most numbers in a group of several tokens, so that it stays in a near cache.
RUN = 16  # Longer sums drift, so each run of this many vectors is added to a compensated total.
ATTEMPTS = 5  # One to find an overflow, three to find the float nearest the mean, one to measure from there.
# A thread with more than NEARBY numbers prefetches the next group, one input in each pass, so memory is never idle.
NEARBY = 1 << 19


class Forward(NamedTuple):
    """A kernel's arguments. Tensors are given by their addresses."""

    width: int
    eps: float
    center: int
    x: int
    s: int
    weight: int
    bias: int
    y: int
    z: int
    rstd: int
    """Where to keep each token's rstd, or 0."""


class Backward(NamedTuple):
    width: int
    eps: float
    center: int
    tokens: int
    block_size: int
    z: int
    grad_y: int
    grad_sum: int
    weight: int
    bias: int
    rstd: int
    grad_z: int
    weight_sums: int
    bias_sums: int


class AddUp(NamedTuple):
    width: int
    blocks: int
    sums: int
    gradient: int


@inline
def padded(width: int) -> int:
    """The length of a row of sums."""
    return -(-width // rows.MOST_LANES) * rows.MOST_LANES


@inline
def group_size(width: int) -> int:
    return min(max(CACHED // width, 1), GROUP)


@inline
def plain_reading(token: Any) -> Any:
    """Scale 1 and shift 0 in the token's precision, so that Numba compiles a loop once and LLVM specializes it."""
    return spill(token, full(1, 1.0))[0], spill(token, full(1, 0.0))[0]


@inline
def add_compensated(total: Any, lost: Any, term: Any) -> Any:
    """Kahan's summation: what rounding lost from the total is added to the next term."""
    term = term + lost
    new_total = total + term
    return new_total, term - (new_total - total)


def each_column(step: Any) -> Any:
    """Turn `step(at, *arguments)` into a loop over the token at `start`."""

    def sweep(token: Any, start: int, width: int, arguments: Any) -> None:
        column, start = 0, opaque(start)
        while column + lanes_of(token) <= width:
            step(rows.whole(token, start, column), *arguments)
            column = opaque(column + lanes_of(token))
        if column < width:
            step(rows.partial(token, start, column, width - column), *arguments)

    sweep.__qualname__ = f"each_column_{step.__name__}"
    return inline(sweep)


def writing(step: Any) -> Any:
    """`each_column` for `step(at, (scale, shift), arguments)`, with a loop of its own for plain tokens."""
    sweep = each_column(step)

    def write(token: Any, start: int, width: int, is_plain: bool, reading: Any, arguments: Any) -> None:
        if is_plain:
            sweep(token, start, width, (plain_reading(token), arguments))
        else:
            sweep(token, start, width, (reading, arguments))

    write.__qualname__ = f"writing_{step.__name__}"
    return inline(write)


def summing(terms: Any, count: int) -> Any:
    """Turn `terms(at, scale, shift, z, ...)`, which joins `count` vectors, into a token's sums, in 8 lanes."""
    token_lanes = count * 8

    def sum_token(start: int, width: int, scale: float, shift: float, inputs: Any) -> Any:
        z, lanes = inputs[0], lanes_of(inputs[0])
        total = lost = rows.zeros(z, token_lanes)
        column = 0
        while column + lanes <= width:
            sums, end = rows.zero_sums(z, count), min(column + RUN * lanes, width)
            while column + lanes <= end:
                sums = sums + terms(rows.whole(z, start, column), scale, shift, *inputs)
                column += lanes
            run = fold(sums, count, token_lanes)
            if column <= RUN * lanes:  # The first run has nothing to compensate, and a narrow token has no other.
                total = run
            else:
                total, lost = add_compensated(total, lost, run)
        if column < width:
            tail = terms(rows.partial(z, start, column, width - column), scale, shift, *inputs)
            total = total + fold(tail, count, token_lanes)
        return fold(total, count, 8)  # With more lanes, a group's sums would not fit into the registers.

    sum_token.__qualname__ = f"summing_{terms.__name__}"
    return inline(sum_token)


def measuring(terms: Any, count: int) -> Any:
    """Turn `terms`, which joins the deviation, its square and more, into the statistics of a group of tokens."""
    sum_token, group_sums = summing(terms, count), GROUP * count

    def measure(first: int, tokens: int, args: Any, inputs: Any) -> Any:
        z, width = inputs[0], args.width
        sums = spill(z, rows.zeros(z, GROUP_LANES))
        scale, shift = full(GROUP, 1.0), full(GROUP, 0.0)
        (one, zero), unsettled = plain_reading(z), (1 << tokens) - 1
        for attempt in range(ATTEMPTS):
            scales, shifts, waiting = spill(z, scale), spill(z, shift), unsettled
            while waiting:
                token = lowest_bit(waiting)
                waiting &= waiting - 1
                start, own = (first + token) * width, span(token * 8, 8)
                if attempt == 0:
                    sums[own] = sum_token(start, width, one, zero, inputs)
                else:
                    sums[own] = sum_token(start, width, scales[token], shifts[token], inputs)
            totals = deal(fold(sums[span(0, GROUP_LANES)], group_sums, group_sums), count)
            offset = totals[0] * (1 / width) if args.center else full(GROUP, 0.0)
            variance = totals[1] * (1 / width) - offset * offset
            nearer = rows.rounded_like(z, shift + offset)
            finite = variance - variance == 0.0
            overflowed = ~finite & (scale == 1.0)
            off_center = finite & (offset * offset >= variance * 0.25) & ~(nearer == shift)
            unsettled &= overflowed | off_center
            if not unsettled or attempt == ATTEMPTS - 1:
                break
            scale = where(overflowed, 2.0**-560 if rows.is_float64(z) else 2.0**-80, scale)
            shift = where(off_center, nearer, shift)
        constant = (variance <= 0.0) & ((1 << tokens) - 1)
        if constant:  # Only eps is left under the root, and scaled it could underflow.
            shift = where(constant, shift / scale, shift)
            scale, variance = where(constant, 1.0, scale), where(constant, 0.0, variance)
        rstd = full(GROUP, 1.0) / sqrt(variance + scale * args.eps * scale)
        return attempt == 0, scale, shift, offset, rstd, totals

    measure.__qualname__ = f"measuring_{terms.__name__}"
    return inline(measure)


@inline
def moments(at: Any, scale: float, shift: float, z: Any, x: Any, s: Any, ahead: bool) -> Any:
    if ahead:
        prefetch(x, at, CACHED)
    value = rows.stored(z, at, x[at] + s[at]) if present(s) else z[at]  # Storing rounds the sum as `x + s` does.
    deviation = inside(at, fma(value, scale, -shift))
    return join(deviation, deviation * deviation)


@inline
def write_output(at: Any, reading: Any, arguments: Any) -> None:
    (scale, shift), ((rstd, intercept), (z, _, s, ahead), (weight, bias), y) = reading, arguments
    if ahead:
        prefetch(s, at, CACHED)
    unit = fma(fma(z[at], scale, -shift), rstd, -intercept)
    if present(weight):
        y[at] = fma(unit, weight[at], bias[at]) if present(bias) else unit * weight[at]
    else:
        y[at] = unit + bias[at] if present(bias) else unit


@inline
def gradient_moments(at: Any, scale: float, shift: float, z: Any, grad_y: Any, weight: Any, ahead: bool) -> Any:
    if ahead:
        prefetch(z, at, CACHED)
    deviation = inside(at, fma(z[at], scale, -shift))
    grad_unit = grad_y[at] * weight[at] if present(weight) else grad_y[at]
    return join(join(deviation, deviation * deviation), join(grad_unit, grad_unit * deviation))


@inline
def write_gradients(at: Any, reading: Any, arguments: Any) -> None:
    (scale, shift), ((rstd, intercept), along, (z, grad_y, weight, ahead), grad_sum, outputs) = reading, arguments
    if ahead:
        prefetch(grad_y, at, CACHED)
    unit = fma(fma(z[at], scale, -shift), rstd, -intercept)
    store_gradients(at, unit, grad_y[at], weight, (rstd, scale), along, grad_sum, outputs)


@inline
def store_gradients(
    at: Any, unit: Any, grad: Any, weight: Any, factors: Any, along: Any, grad_sum: Any, outputs: Any
) -> None:
    """The product of the two `factors` is the token's rstd, which alone could underflow."""
    (along_ones, along_unit), (grad_z, weight_sums, bias_sums) = along, outputs
    grad_unit = grad * weight[at] if present(weight) else grad
    value = fma(unit, -along_unit, grad_unit - along_ones) * factors[0] * factors[1]
    grad_z[at] = value + grad_sum[at] if present(grad_sum) else value
    slot = in_lane_order(at)
    if present(weight_sums):
        weight_sums[slot] = fma(grad, unit, weight_sums[slot])
    if present(bias_sums):
        bias_sums[slot] = bias_sums[slot] + grad


@inline
def cleared(sums: Any, width: int) -> Any:
    if present(sums):
        for column in range(0, padded(width), rows.LANES):
            sums[rows.whole(sums, 0, column)] = rows.zero_sums(sums, 1)
    return sums


measure_tokens, measure_token_gradients = measuring(moments, 2), measuring(gradient_moments, 4)
write_token, write_token_gradients = writing(write_output), writing(write_gradients)


def forward(token: str, residual: str, weight: str, bias: str) -> Kernel:
    """The kernel over tokens."""
    number = "float64" if token == "float64" else "float32"

    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        z, y, width = tokens_at(token, args.z, 0), tokens_at(token, args.y, 0), args.width
        ahead = (end - begin) * width > NEARBY
        inputs = z, tokens_at(token, args.x, 0), tokens_at(residual, args.s, 0), ahead
        parameters = features_at(weight, args.weight, 0), features_at(bias, args.bias, 0)
        group = group_size(width)
        for first in range(begin, end, group):
            tokens = min(group, end - first)
            is_plain, scale, shift, offset, rstd, _ = measure_tokens(first, tokens, args, inputs)
            scales, shifts = spill(z, scale), spill(z, shift)
            rstds, intercepts = spill(z, rstd), spill(z, offset * rstd)
            for index in range(tokens):
                step = (rstds[index], intercepts[index]), inputs, parameters, y
                write_token(z, (first + index) * width, width, is_plain, (scales[index], shifts[index]), step)
            if args.rstd:
                kept, unscaled = tokens_at(number, args.rstd, first), spill(z, rstd * (scale * RSTD_FACTOR))
                for index in range(tokens):
                    kept[index] = unscaled[index]

    return kernel


def backward(token: str, weight: str, grad_sum: str, weight_sums: str, bias_sums: str) -> Kernel:
    """The kernel over blocks of tokens. Each block has its own rows of sums for the parameters' gradients."""

    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        z, carried, width = tokens_at(token, args.z, 0), tokens_at(grad_sum, args.grad_sum, 0), args.width
        ahead = (end - begin) * args.block_size * width > NEARBY
        inputs = z, tokens_at(token, args.grad_y, 0), features_at(weight, args.weight, 0), ahead
        group = group_size(width)
        for block in range(begin, end):
            outputs = (
                tokens_at(token, args.grad_z, 0),
                cleared(features_at(weight_sums, args.weight_sums, block * padded(width)), width),
                cleared(features_at(bias_sums, args.bias_sums, block * padded(width)), width),
            )
            last = min((block + 1) * args.block_size, args.tokens)
            for first in range(block * args.block_size, last, group):
                tokens = min(group, last - first)
                is_plain, scale, shift, offset, rstd, totals = measure_token_gradients(first, tokens, args, inputs)
                scales, shifts = spill(z, scale), spill(z, shift)
                rstds, intercepts = spill(z, rstd), spill(z, offset * rstd)
                along_ones = spill(z, totals[2] * (1 / width) if args.center else full(GROUP, 0.0))
                along_unit = spill(z, (totals[3] - offset * totals[2]) * (1 / width) * rstd)
                for index in range(tokens):
                    reading, along = (scales[index], shifts[index]), (along_ones[index], along_unit[index])
                    step = (rstds[index], intercepts[index]), along, inputs, carried, outputs
                    write_token_gradients(z, (first + index) * width, width, is_plain, reading, step)

    return kernel


def add_up(token: str, number: str, parameter: str) -> Kernel:
    """The kernel over groups of columns that adds up the blocks' sums, in one order on any number of threads."""

    def kernel(begin: int, end: int, arguments: Any) -> None:
        args, like = arguments[0], tokens_at(token, 0, 0)
        gradient = features_at(parameter, args.gradient, 0)
        for column in range(begin * rows.MOST_LANES, min(end * rows.MOST_LANES, args.width), lanes_of(like)):
            at = rows.partial(like, 0, column, min(args.width - column, lanes_of(like)))
            total = lost = rows.zero_sums(like, 1)
            for block in range(args.blocks):
                sums = features_at(number, args.sums, block * padded(args.width))
                total, lost = add_compensated(total, lost, sums[in_lane_order(at)])
            gradient[at] = total

    return kernel

"""The Triton kernels. They follow `cpu/passes.py`: sum, correct the scale or shift if needed, then write.

A token of at most BLOCK numbers is read once and held in registers. A WIDE one is read again, BLOCK at a time,
in each pass. An absent tensor is None, and its code is compiled out.
"""

import triton
import triton.language as tl


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < width, other=0.0).to(tl.float32)


@triton.jit
def _write(row: tl.tensor, columns: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < width)


@triton.jit
def _read_sum(x: tl.tensor, s: tl.tensor, at: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    z = _read(x + at, columns, width)
    if s is not None:
        z = (z + _read(s + at, columns, width)).to(x.dtype.element_ty).to(tl.float32)  # Rounded as `x + s` is.
    return z


@triton.jit
def _times(values: tl.tensor, weight: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if weight is not None:
        values = values * _read(weight, columns, width)
    return values


@triton.jit
def _mean(total: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.div_rn(total.to(tl.float32), tl.cast(width, tl.float32))


@triton.jit
def _moments(
    held: tl.tensor,
    x: tl.tensor,
    s: tl.tensor,
    at: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and the variance of z * scale - shift."""
    columns = tl.arange(0, BLOCK)
    deviation = tl.where(columns < width, held * scale - shift, 0.0)
    total, squares = tl.sum(deviation), tl.sum(deviation * deviation)
    if WIDE:
        total, squares = total.to(tl.float64), squares.to(tl.float64)  # Long float32 sums drift.
        start = tl.full((), BLOCK, tl.int64)
        while start < width:
            z = _read_sum(x, s, at, start + columns, width)
            deviation = tl.where(start + columns < width, z * scale - shift, 0.0)
            total += tl.sum(deviation).to(tl.float64)
            squares += tl.sum(deviation * deviation).to(tl.float64)
            start += BLOCK
    offset = _mean(total, width) if CENTER else tl.zeros((), tl.float32)
    return offset, _mean(squares, width) - offset * offset


@triton.jit
def _measure(
    held: tl.tensor,
    x: tl.tensor,
    s: tl.tensor,
    at: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The numbers for which the normalized token is (z * scale - shift - offset) * rstd."""
    scale, shift = tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32)
    offset, variance = _moments(held, x, s, at, width, scale, shift, CENTER, BLOCK, WIDE)
    if (variance - variance) != 0:  # Not finite: the squares overflowed.
        scale = tl.full((), 2.0**-80, tl.float32)
        offset, variance = _moments(held, x, s, at, width, scale, shift, CENTER, BLOCK, WIDE)
    if CENTER:
        attempts = tl.zeros((), tl.int32)
        while (offset * offset >= variance * 0.25) & (shift + offset != shift) & (attempts < 3):
            shift += offset
            offset, variance = _moments(held, x, s, at, width, scale, shift, CENTER, BLOCK, WIDE)
            attempts += 1
    if variance <= 0:  # Only eps is left under the root, and scaled it could underflow.
        shift = tl.where(scale == 1, shift, shift * 2.0**80)
        scale, variance = tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32)
    root = tl.sqrt_rn(variance + tl.cast(eps, tl.float32) * scale * scale)
    return scale, shift, offset, tl.div_rn(tl.full((), 1.0, tl.float32), root)


@triton.jit
def forward(
    x: tl.tensor,
    s: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    kept_sum: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One program a token."""
    at = tl.program_id(0).to(tl.int64) * width
    z = _read_sum(x, s, at, tl.arange(0, BLOCK), width)
    scale, shift, offset, rstd = _measure(z, x, s, at, width, eps, CENTER, BLOCK, WIDE)
    start = tl.zeros((), tl.int64)
    while start < (width if WIDE else BLOCK):
        columns = start + tl.arange(0, BLOCK)
        if WIDE:
            z = _read_sum(x, s, at, columns, width)
        if kept_sum is not None:
            _write(kept_sum + at, columns, width, z)
        value = _times((z * scale - shift - offset) * rstd, weight, columns, width)
        if bias is not None:
            value += _read(bias, columns, width)
        _write(y + at, columns, width, value)
        start += BLOCK


@triton.jit
def _unit(z: tl.tensor, statistics: tl.tuple, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    scale, shift, offset, rstd = statistics
    return tl.where(columns < width, (z * scale - shift - offset) * rstd, 0.0)


@triton.jit
def _add_to(sums: tl.tensor, at: tl.tensor, columns: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    if sums is not None:
        _write(sums + at, columns, width, _read(sums + at, columns, width) + values)


@triton.jit(do_not_specialize=["tokens", "block_size"])  # So the kernel that was checked serves every batch.
def backward(
    z: tl.tensor,
    grad_y: tl.tensor,
    grad_sum: tl.tensor,
    weight: tl.tensor,
    grad_z: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    tokens: tl.tensor,
    block_size: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One program a block of tokens. It alone writes its rows of sums, so there are no atomics."""
    block = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK)
    weight_total, bias_total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    token = block * block_size
    while token < tl.minimum((block + 1) * block_size, tokens):
        at = token * width
        held, grad = _read(z + at, head, width), _read(grad_y + at, head, width)
        statistics = _measure(held, z, None, at, width, eps, CENTER, BLOCK, WIDE)
        unit, grad_unit = _unit(held, statistics, head, width), _times(grad, weight, head, width)
        along_ones, along_unit = tl.sum(grad_unit), tl.sum(grad_unit * unit)
        if WIDE:
            along_ones, along_unit = along_ones.to(tl.float64), along_unit.to(tl.float64)
            start = tl.full((), BLOCK, tl.int64)
            while start < width:
                columns = start + head
                unit = _unit(_read(z + at, columns, width), statistics, columns, width)
                grad_unit = _times(_read(grad_y + at, columns, width), weight, columns, width)
                along_ones += tl.sum(grad_unit).to(tl.float64)
                along_unit += tl.sum(grad_unit * unit).to(tl.float64)
                start += BLOCK
        else:
            weight_total += grad * unit
            bias_total += grad
        along_ones = _mean(along_ones, width) if CENTER else 0.0
        along_unit = _mean(along_unit, width)
        start = tl.zeros((), tl.int64)
        while start < (width if WIDE else BLOCK):
            columns = start + head
            if WIDE:
                grad = _read(grad_y + at, columns, width)
                unit = _unit(_read(z + at, columns, width), statistics, columns, width)
                grad_unit = _times(grad, weight, columns, width)
                _add_to(weight_sums, block * width, columns, width, grad * unit)
                _add_to(bias_sums, block * width, columns, width, grad)
            value = (grad_unit - along_ones - unit * along_unit) * statistics[3] * statistics[0]
            if grad_sum is not None:
                value += _read(grad_sum + at, columns, width)
            _write(grad_z + at, columns, width, value)
            start += BLOCK
        if WIDE:
            tl.debug_barrier()  # The next token may read these sums from other threads.
        token += 1
    if not WIDE:
        if weight_sums is not None:
            _write(weight_sums + block * width, head, width, weight_total)
        if bias_sums is not None:
            _write(bias_sums + block * width, head, width, bias_total)

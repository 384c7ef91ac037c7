"""The Triton kernels. They follow `cpu/norm/passes.py`: sum, correct the scale or shift if needed, then write.

A token of at most BLOCK numbers is read once and held in registers. A wider one is read again, BLOCK numbers at a
time, in each pass. An absent tensor is None, and its code is compiled out.
"""

import triton
import triton.language as tl


@triton.jit
def _fetch(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, mask=columns < WIDTH, other=0.0)


@triton.jit
def _read(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return _fetch(row, columns, WIDTH).to(tl.float32)


@triton.jit
def _write(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < WIDTH)


@triton.jit
def _read_sum(x: tl.tensor, s: tl.tensor, at: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    z = _read(x + at, columns, WIDTH)
    if s is not None:
        z = (z + _read(s + at, columns, WIDTH)).to(x.dtype.element_ty).to(tl.float32)  # Rounded as `x + s` is.
    return z


@triton.jit
def _times(values: tl.tensor, weight: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if weight is not None:
        values = values * _read(weight, columns, WIDTH)
    return values


@triton.jit
def _mean(total: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH & (WIDTH - 1) == 0:  # The reciprocal of a power of two is exact, and dividing is slow.
        return total.to(tl.float32) * (1 / WIDTH)
    else:
        return tl.div_rn(total.to(tl.float32), tl.full((), WIDTH, tl.float32))


@triton.jit
def _moments(
    held: tl.tensor,
    x: tl.tensor,
    s: tl.tensor,
    at: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The mean and the variance of z * scale - shift."""
    columns = tl.arange(0, BLOCK)
    deviation = tl.where(columns < WIDTH, tl.fma(held, scale, -shift), 0.0)
    total, squares = tl.sum(deviation, 0), tl.sum(deviation * deviation, 0)
    if WIDTH > BLOCK:
        total, squares = total.to(tl.float64), squares.to(tl.float64)  # Long float32 sums drift.
        start = tl.full((), BLOCK, tl.int64)
        while start < WIDTH:
            z = _read_sum(x, s, at, start + columns, WIDTH)
            deviation = tl.where(start + columns < WIDTH, tl.fma(z, scale, -shift), 0.0)
            more, more_squares = tl.sum(deviation, 0), tl.sum(deviation * deviation, 0)
            total += more.to(tl.float64)
            squares += more_squares.to(tl.float64)
            start += BLOCK
    offset = _mean(total, WIDTH) if CENTER else tl.zeros((), tl.float32)
    return offset, _mean(squares, WIDTH) - offset * offset


@triton.jit
def _measure(
    held: tl.tensor,
    x: tl.tensor,
    s: tl.tensor,
    at: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The numbers for which the normalized token is (z * scale - shift - offset) * rstd."""
    scale, shift = tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32)
    offset, variance = _moments(held, x, s, at, scale, shift, WIDTH, CENTER, BLOCK)
    if (variance - variance) != 0:  # Not finite: the squares overflowed.
        scale = tl.full((), 2.0**-80, tl.float32)
        offset, variance = _moments(held, x, s, at, scale, shift, WIDTH, CENTER, BLOCK)
    if CENTER:
        attempts = tl.zeros((), tl.int32)
        while (offset * offset >= variance * 0.25) & (shift + offset != shift) & (attempts < 3):
            shift += offset
            offset, variance = _moments(held, x, s, at, scale, shift, WIDTH, CENTER, BLOCK)
            attempts += 1
    if variance <= 0:  # Only eps is left under the root, and scaled it could underflow.
        shift = tl.where(scale == 1, shift, shift * 2.0**80)
        scale, variance = tl.full((), 1.0, tl.float32), tl.zeros((), tl.float32)
    root = tl.sqrt_rn(variance + tl.cast(eps, tl.float32) * scale * scale)
    return scale, shift, offset, tl.div_rn(tl.full((), 1.0, tl.float32), root)


@triton.jit
def _unit(z: tl.tensor, statistics: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    scale, shift, offset, rstd = statistics
    return tl.where(columns < WIDTH, (tl.fma(z, scale, -shift) - offset) * rstd, 0.0)


@triton.jit
def forward(
    x: tl.tensor,
    s: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    kept_sum: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each token."""
    at, head = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    z = _read_sum(x, s, at, head, WIDTH)
    statistics = _measure(z, x, s, at, eps, WIDTH, CENTER, BLOCK)
    _write_output(z, statistics, weight, bias, y, kept_sum, at, head, WIDTH)
    if WIDTH > BLOCK:
        start = tl.full((), BLOCK, tl.int64)
        while start < WIDTH:
            z = _read_sum(x, s, at, start + head, WIDTH)
            _write_output(z, statistics, weight, bias, y, kept_sum, at, start + head, WIDTH)
            start += BLOCK


@triton.jit
def _write_output(
    z: tl.tensor,
    statistics: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    kept_sum: tl.tensor,
    at: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if kept_sum is not None:
        _write(kept_sum + at, columns, WIDTH, z)
    value = _times(_unit(z, statistics, columns, WIDTH), weight, columns, WIDTH)
    if bias is not None:
        value += _read(bias, columns, WIDTH)
    _write(y + at, columns, WIDTH, value)


@triton.jit
def _write_gradient(
    unit: tl.tensor,
    grad_unit: tl.tensor,
    statistics: tl.tuple,
    along: tl.tuple,
    grad_sum: tl.tensor,
    grad_z: tl.tensor,
    at: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
) -> None:
    """`along` holds the token's sums of grad_unit and of grad_unit * unit."""
    if CENTER:
        grad_unit -= _mean(along[0], WIDTH)
    value = tl.fma(unit, -_mean(along[1], WIDTH), grad_unit) * statistics[3] * statistics[0]
    if grad_sum is not None:
        value += _read(grad_sum + at, columns, WIDTH)
    _write(grad_z + at, columns, WIDTH, value)


@triton.jit(do_not_specialize=["tokens", "block_size"])  # So the kernel that was checked serves every batch.
def backward(
    z: tl.tensor,
    grad_y: tl.tensor,
    grad_sum: tl.tensor,
    weight: tl.tensor,
    grad_z: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int64,
    block_size: tl.int64,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
    WEIGHT_SUMS: tl.constexpr,
    BIAS_SUMS: tl.constexpr,
) -> None:
    """One program for each block of held tokens. It alone writes its two rows of `sums`, so there are no atomics."""
    block, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, end = block * block_size * WIDTH, tl.minimum((block + 1) * block_size, tokens) * WIDTH
    weight_total, bias_total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    next_z, next_grad = _fetch(z + at, columns, WIDTH), _fetch(grad_y + at, columns, WIDTH)
    while at < end:
        held, grad = next_z.to(tl.float32), next_grad.to(tl.float32)
        ahead = tl.minimum(at + WIDTH, end - WIDTH)  # The next token arrives while the threads work on this one.
        next_z, next_grad = _fetch(z + ahead, columns, WIDTH), _fetch(grad_y + ahead, columns, WIDTH)
        statistics = _measure(held, z, None, at, eps, WIDTH, CENTER, BLOCK)
        unit, grad_unit = _unit(held, statistics, columns, WIDTH), _times(grad, weight, columns, WIDTH)
        weight_total = tl.fma(grad, unit, weight_total)
        bias_total += grad
        along = tl.sum(grad_unit, 0), tl.sum(grad_unit * unit, 0)
        _write_gradient(unit, grad_unit, statistics, along, grad_sum, grad_z, at, columns, WIDTH, CENTER)
        at += WIDTH
    if WEIGHT_SUMS:
        _write(sums + 2 * block * WIDTH, columns, WIDTH, weight_total)
    if BIAS_SUMS:
        _write(sums + (2 * block + 1) * WIDTH, columns, WIDTH, bias_total)


@triton.jit
def wide_backward(
    z: tl.tensor,
    grad_y: tl.tensor,
    grad_sum: tl.tensor,
    weight: tl.tensor,
    grad_z: tl.tensor,
    measured: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each token. It leaves the token's four statistics in `measured`, for `wide_sums`."""
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at = token * WIDTH
    held, grad_held = _read(z + at, head, WIDTH), _times(_read(grad_y + at, head, WIDTH), weight, head, WIDTH)
    statistics = _measure(held, z, None, at, eps, WIDTH, CENTER, BLOCK)
    for index in tl.static_range(4):
        tl.store(measured + 4 * token + index, statistics[index])
    unit_held = _unit(held, statistics, head, WIDTH)
    along_ones, along_unit = tl.sum(grad_held, 0), tl.sum(grad_held * unit_held, 0)
    if WIDTH > BLOCK:
        along_ones, along_unit = along_ones.to(tl.float64), along_unit.to(tl.float64)
        start = tl.full((), BLOCK, tl.int64)
        while start < WIDTH:
            unit = _unit(_read(z + at, start + head, WIDTH), statistics, start + head, WIDTH)
            grad_unit = _times(_read(grad_y + at, start + head, WIDTH), weight, start + head, WIDTH)
            more_ones, more_unit = tl.sum(grad_unit, 0), tl.sum(grad_unit * unit, 0)
            along_ones += more_ones.to(tl.float64)
            along_unit += more_unit.to(tl.float64)
            start += BLOCK
    along = along_ones, along_unit
    _write_gradient(unit_held, grad_held, statistics, along, grad_sum, grad_z, at, head, WIDTH, CENTER)
    if WIDTH > BLOCK:
        start = tl.full((), BLOCK, tl.int64)
        while start < WIDTH:
            unit = _unit(_read(z + at, start + head, WIDTH), statistics, start + head, WIDTH)
            grad_unit = _times(_read(grad_y + at, start + head, WIDTH), weight, start + head, WIDTH)
            _write_gradient(unit, grad_unit, statistics, along, grad_sum, grad_z, at, start + head, WIDTH, CENTER)
            start += BLOCK


@triton.jit(do_not_specialize=["tokens", "block_size"])
def wide_sums(
    z: tl.tensor,
    grad_y: tl.tensor,
    measured: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int64,
    block_size: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The `sums` of `backward`, with one program for each BLOCK columns of a block of tokens."""
    program, parts = tl.program_id(0).to(tl.int64), (WIDTH + BLOCK - 1) // BLOCK
    block, columns = program // parts, program % parts * BLOCK + tl.arange(0, BLOCK)
    token, end = block * block_size, tl.minimum((block + 1) * block_size, tokens)
    weight_total, bias_total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    while token < end:
        own = measured + 4 * token
        statistics = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
        grad = _read(grad_y + token * WIDTH, columns, WIDTH)
        unit = _unit(_read(z + token * WIDTH, columns, WIDTH), statistics, columns, WIDTH)
        weight_total = tl.fma(grad, unit, weight_total)
        bias_total += grad
        token += 1
    _write(sums + 2 * block * WIDTH, columns, WIDTH, weight_total)
    _write(sums + (2 * block + 1) * WIDTH, columns, WIDTH, bias_total)


@triton.jit
def _add_up(
    sums: tl.tensor,
    gradient: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total, first = tl.zeros((ROWS, BLOCK), tl.float64), tl.zeros((), tl.int64)
    while first < blocks:
        rows = first + tl.arange(0, ROWS)[:, None]
        inside = (rows < blocks) & (columns[None, :] < WIDTH)
        total += tl.load(sums + 2 * rows * WIDTH + columns[None, :], mask=inside, other=0.0).to(tl.float64)
        first += ROWS
    _write(gradient, columns, WIDTH, tl.sum(total, 0).to(tl.float32))


@triton.jit(do_not_specialize=["blocks"])
def add_up(
    sums: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    blocks: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The parameters' gradients from the blocks' sums, with one program for each BLOCK columns."""
    if grad_weight is not None:
        _add_up(sums, grad_weight, blocks, WIDTH, BLOCK, ROWS)
    if grad_bias is not None:
        _add_up(sums + WIDTH, grad_bias, blocks, WIDTH, BLOCK, ROWS)

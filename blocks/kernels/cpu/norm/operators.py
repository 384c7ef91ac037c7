"""The CPU side of `torch.ops.addnorm`: C functions that check the tensors, allocate the results and launch a kernel.

They find the kernel in a table, by the tensors' dtypes. Only valid mixes are ever put there, so one lookup checks the
dtypes too. An exception cannot leave a C function: each operator catches it, releases all it holds, and declines.
"""

from typing import Any

from ..interface import (
    ABSENT,
    DTYPES,
    FLOAT32,
    FLOAT64,
    ITEM_SIZES,
    Input,
    as_float,
    create,
    hand_over,
    launch,
    pointer_to,
    read,
    release,
    require,
    same_shape,
    words,
    words_named,
)
from ..simd.llvm import inline
from ..simd.rows import MOST_LANES
from . import passes

GRAIN = 4096  # Fewer numbers than this are not worth waking a thread for.
TABLE, CODES = "addnorm_kernels", len(DTYPES)
FORWARD, BACKWARD, ADD_UP = range(3)
SLOTS = 3 * CODES**5


@inline
def slot(kind: int, dtypes: Any) -> int:
    """A kernel's place in the table."""
    place = 0
    for dtype in dtypes:
        place = place * CODES + dtype
    return 3 * place + kind


@inline
def backward_dtypes(z: int, grad_sum: int, weight: int, wants_weight: bool, wants_bias: bool) -> Any:
    """The dtypes of the backward kernel, and of the kernel that adds up its sums."""
    number = FLOAT64 if z == FLOAT64 else FLOAT32
    weight_sums, bias_sums = number if wants_weight else ABSENT, number if wants_bias else ABSENT
    return (z, weight, grad_sum, weight_sums, bias_sums), (z, number, number if weight == ABSENT else weight)


@inline
def _find(kind: int, dtypes: Any) -> int:
    kernel = words_named(TABLE)[slot(kind, dtypes)]
    require(kernel != 0)
    return kernel


@inline
def _width(tokens: Input) -> int:
    require(tokens.dtype != ABSENT and tokens.sizes[tokens.dim - 1] > 0)
    return tokens.sizes[tokens.dim - 1]


@inline
def _absent_or_like(tensor: Input, tokens: Input) -> bool:
    return tensor.dtype == ABSENT or same_shape(tensor, tokens)


@inline
def _absent_or_row(tensor: Input, width: int) -> bool:
    return tensor.dtype == ABSENT or (tensor.dim == 1 and tensor.numel == width)


@inline
def forward(stack: Any, results: Any, outputs: int) -> None:
    """`norm` and `add_norm`. The stack holds the arguments in the order of the operator's schema."""
    x, s, weight, bias = read(stack, 0), read(stack, 1), read(stack, 2), read(stack, 3)
    eps, center, keep_sum = as_float(stack[4]), stack[5] & 1, outputs == 2
    require(s.dtype != ABSENT or not keep_sum)
    width = _width(x)
    require(_absent_or_like(s, x) and _absent_or_row(weight, width) and _absent_or_row(bias, width))
    kernel = _find(FORWARD, (x.dtype, s.dtype, weight.dtype, bias.dtype))
    y, z = create(results, 0, x.dtype, x.dim, x.sizes), x.data
    if s.dtype != ABSENT:
        z = create(results, 1, x.dtype, x.dim, x.sizes) if keep_sum else y  # A sum that is not kept waits in y.
    arguments = passes.Forward(
        width=width, eps=eps, center=center, x=x.data, s=s.data, weight=weight.data, bias=bias.data, y=y, z=z
    )
    launch(kernel, x.numel // width, GRAIN // width, arguments)


@inline
def backward(stack: Any, results: Any, outputs: int) -> None:
    z, grad_y, grad_sum, weight = read(stack, 0), read(stack, 1), read(stack, 2), read(stack, 3)
    eps, center, wants = as_float(stack[4]), stack[5] & 1, (stack[6] & 1, stack[7] & 1)
    width = _width(z)
    require(grad_y.dtype == z.dtype and same_shape(grad_y, z))
    require(_absent_or_like(grad_sum, z) and _absent_or_row(weight, width))
    dtypes, sum_dtypes = backward_dtypes(z.dtype, grad_sum.dtype, weight.dtype, wants[0], wants[1])
    kernel, (_, number, parameter) = _find(BACKWARD, dtypes), sum_dtypes

    # Blocks depend on the shape alone, so every thread count gives the same bits. Longer ones would drift.
    tokens = z.numel // width
    block_size = min(max(tokens // 128, 1) * 8, 128)
    blocks = -(-tokens // block_size)
    length = blocks * passes.padded(width)
    weight_sums = create(results, 3, number, 1, pointer_to(2 * length))
    sums = weight_sums, weight_sums + length * ITEM_SIZES[number]
    arguments = passes.Backward(
        width=width,
        eps=eps,
        center=center,
        tokens=tokens,
        block_size=block_size,
        z=z.data,
        grad_y=grad_y.data,
        grad_sum=grad_sum.data,
        weight=weight.data,
        grad_z=create(results, 0, z.dtype, z.dim, z.sizes),
        weight_sums=sums[0],
        bias_sums=sums[1],
    )
    launch(kernel, blocks, GRAIN // (block_size * width), arguments)
    for which in range(2):
        if wants[which]:
            gradient = create(results, 1 + which, parameter, 1, pointer_to(width))
            adding = passes.AddUp(width=width, blocks=blocks, sums=sums[which], gradient=gradient)
            grain = 4 * GRAIN // (max(blocks, 1) * MOST_LANES)
            launch(_find(ADD_UP, sum_dtypes), passes.padded(width) // MOST_LANES, grain, adding)


def boxed(body: Any) -> Any:
    """`body` in the dispatcher's calling convention. It has four tensors, and up to four to fill."""

    def operator(stack: Any, inputs: int, outputs: int) -> None:
        results = words(4)
        try:
            body(stack, results, outputs)
        except Exception:
            release(results, 4)
        release(stack, 4)
        hand_over(results, stack, outputs)
        for scratch in range(outputs, 4):
            release(pointer_to(results[scratch]), 1)

    return operator

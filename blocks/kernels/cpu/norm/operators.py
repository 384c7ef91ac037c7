"""The CPU side of `torch.ops.addnorm`: C functions that check the tensors, allocate the results and launch a kernel.

They find the kernel in a table, by the tensors' dtypes. Only valid mixes are ever put there, so one lookup checks the
dtypes too. An operator that cannot serve a call raises, and its caller then gets None.

The order of allocation matters with glibc, which returns a free top of the heap to the system and then pays a page
fault for every 4 KB. So the sum, which autograd frees first, is allocated before the output and lies below it. Scratch
is allocated after the large results, or it would split a free block that one of them fits.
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
    launch,
    pointer_to,
    read,
    require,
    same_shape,
    words_named,
)
from ..simd.llvm import inline
from ..simd.rows import MOST_LANES
from . import passes
from .from_output import gives_the_input_back, outweigh_a_bias

GRAIN = 4096  # Fewer numbers than this are not worth waking a thread for.
BLOCKS_IN_A_SET = 16  # The backward pass cuts its tokens into whole sets of blocks, which threads can share evenly.
LONGEST_BLOCK = 128  # In tokens. The sums of a longer one would drift.
TABLE, CODES = "addnorm_kernels", len(DTYPES)
KINDS = 4
FORWARD, BACKWARD, FROM_OUTPUT, ADD_UP = range(KINDS)
SLOTS = KINDS * CODES**6


@inline
def slot(kind: int, dtypes: Any) -> int:
    """A kernel's place in the table."""
    place = 0
    for dtype in dtypes:
        place = place * CODES + dtype
    return KINDS * place + kind


@inline
def sum_dtypes(token: int, weight: int, wants_weight: bool, wants_bias: bool) -> Any:
    """The dtypes of the sums for the weight and for the bias, and those of the kernel that adds them up."""
    number = FLOAT64 if token == FLOAT64 else FLOAT32
    sums = number if wants_weight else ABSENT, number if wants_bias else ABSENT
    return sums, (token, number, number if weight == ABSENT else weight)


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
def forward(stack: Any, inputs: int, results: Any, outputs: int) -> None:
    """`norm` and `add_norm`. The stack holds the arguments in the order of the operator's schema."""
    kernel, tensors = _forward_inputs(stack)
    _run_forward(kernel, stack, results, tensors, outputs == 2, False)


@inline
def norm_and_rstd(stack: Any, inputs: int, results: Any, outputs: int) -> None:
    """An operator of its own, so that only `memory_efficient` waits for its checks to compile."""
    kernel, tensors = _forward_inputs(stack)
    x, _, weight, bias = tensors
    width = _width(x)
    require(gives_the_input_back(x, weight, bias, width))
    rstd = _run_forward(kernel, stack, results, tensors, stack[6] & 1 == 1, True)
    require(bias.dtype == ABSENT or outweigh_a_bias(x.dtype, rstd, x.numel // width, as_float(stack[4])))


@inline
def _forward_inputs(stack: Any) -> Any:
    """The kernel, and the tensors once they are known to fit together."""
    x, s, weight, bias = read(stack, 0), read(stack, 1), read(stack, 2), read(stack, 3)
    width = _width(x)
    require(_absent_or_like(s, x) and _absent_or_row(weight, width) and _absent_or_row(bias, width))
    return _find(FORWARD, (x.dtype, s.dtype, weight.dtype, bias.dtype)), (x, s, weight, bias)


@inline
def _run_forward(kernel: int, stack: Any, results: Any, tensors: Any, keep_sum: bool, keep_rstd: bool) -> int:
    """Returns the address of the rstds."""
    x, s, weight, bias = tensors
    width, eps, center = _width(x), as_float(stack[4]), stack[5] & 1
    require(s.dtype != ABSENT or not keep_sum)
    z = create(results, 1, x.dtype, x.dim, x.sizes) if keep_sum else x.data
    y = create(results, 0, x.dtype, x.dim, x.sizes)
    if s.dtype != ABSENT and not keep_sum:
        z = y  # A sum that is not kept waits in y.
    rstd = create(results, 2, x.dtype, 1, pointer_to(x.numel // width)) if keep_rstd else 0
    arguments = passes.Forward(width, eps, center, x.data, s.data, weight.data, bias.data, y, z, rstd)
    launch(kernel, x.numel // width, GRAIN // width, arguments)
    return rstd


@inline
def backward(stack: Any, inputs: int, results: Any, outputs: int) -> None:
    z, grad_y, grad_sum, weight = read(stack, 0), read(stack, 1), read(stack, 2), read(stack, 3)
    eps, center, wants = as_float(stack[4]), stack[5] & 1, (stack[6] & 1, stack[7] & 1)
    sums, _ = sum_dtypes(z.dtype, weight.dtype, wants[0], wants[1])
    kernel = _find(BACKWARD, (z.dtype, weight.dtype, grad_sum.dtype, sums[0], sums[1]))
    _run_backward(kernel, results, (z, grad_y, grad_sum, weight), (0, 0), eps, center, wants)


@inline
def backward_from_output(stack: Any, inputs: int, results: Any, outputs: int) -> None:
    y, grad_y, grad_sum, weight = read(stack, 0), read(stack, 1), read(stack, 2), read(stack, 3)
    bias, rstd, center, wants = read(stack, 4), read(stack, 5), stack[6] & 1, (stack[7] & 1, stack[8] & 1)
    width = _width(y)
    require(_absent_or_row(bias, width) and rstd.dtype == y.dtype and rstd.dim == 1 and rstd.numel * width == y.numel)
    sums, _ = sum_dtypes(y.dtype, weight.dtype, wants[0], wants[1])
    kernel = _find(FROM_OUTPUT, (y.dtype, weight.dtype, bias.dtype, grad_sum.dtype, sums[0], sums[1]))
    _run_backward(kernel, results, (y, grad_y, grad_sum, weight), (bias.data, rstd.data), 0.0, center, wants)


@inline
def _run_backward(kernel: int, results: Any, inputs: Any, more: Any, eps: float, center: int, wants: Any) -> None:
    """`more` holds the addresses of the bias and of the rstds, which only the pass from the output reads."""
    z, grad_y, grad_sum, weight = inputs
    width = _width(z)
    require(grad_y.dtype == z.dtype and same_shape(grad_y, z))
    require(_absent_or_like(grad_sum, z) and _absent_or_row(weight, width))
    _, adding_dtypes = sum_dtypes(z.dtype, weight.dtype, wants[0], wants[1])
    _, number, parameter = adding_dtypes

    # Blocks depend on the shape alone, so every thread count gives the same bits.
    tokens = z.numel // width
    sets = max(-(-tokens // (BLOCKS_IN_A_SET * LONGEST_BLOCK)), 1)
    block_size = max(-(-tokens // (BLOCKS_IN_A_SET * sets)), passes.GROUP)
    blocks = -(-tokens // block_size)
    length = blocks * passes.padded(width)
    grad_z = create(results, 0, z.dtype, z.dim, z.sizes)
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
        bias=more[0],
        rstd=more[1],
        grad_z=grad_z,
        weight_sums=sums[0],
        bias_sums=sums[1],
    )
    launch(kernel, blocks, GRAIN // (block_size * width), arguments)
    for which in range(2):
        if wants[which]:
            gradient = create(results, 1 + which, parameter, 1, pointer_to(width))
            adding = passes.AddUp(width=width, blocks=blocks, sums=sums[which], gradient=gradient)
            grain = 4 * GRAIN // (max(blocks, 1) * MOST_LANES)
            launch(_find(ADD_UP, adding_dtypes), passes.padded(width) // MOST_LANES, grain, adding)

"""The one C function behind every step's operator. It follows a plan, which `plans.py` has worked out from the shapes.

A plan is a tensor of 64-bit words: a `Header`, the kernel's record without its addresses, then for each input and each
tensor to allocate its slot in the record, dtype, number of axes and sizes, and last the parameters to add up.
"""

from typing import Any, NamedTuple

from ..interface import create, launch, launch_at, read, require, words, words_at, words_named
from ..norm import passes
from ..simd.llvm import inline
from ..simd.rows import MOST_LANES
from .tokens import Arguments

GRAIN = 16384  # Fewer numbers than this are not worth waking a thread for.
SEAL = "addnorm_seal"
"""Names a number that is drawn in each process. A plan holds addresses of code, so no other tensor may pass for one."""


class Header(NamedTuple):
    seal: int
    inputs: int
    allocated: int
    parameters: int
    kernel: int
    adding_kernel: int
    blocks: int
    grain: int


HEADER_WORDS, RECORD_WORDS = len(Header._fields), len(Arguments._fields)


@inline
def execute(stack: Any, inputs: int, results: Any, outputs: int) -> None:
    """The stack holds the step's tensors and then the plan."""
    given = read(stack, inputs - 1)
    require(given.numel > HEADER_WORDS + RECORD_WORDS)
    plan = words_at(given.data)
    header = Header(plan[0], plan[1], plan[2], plan[3], plan[4], plan[5], plan[6], plan[7])
    require(header.seal == words_named(SEAL)[0] and header.inputs == inputs - 1)
    record = words(RECORD_WORDS)
    for word in range(RECORD_WORDS):
        record[word] = plan[HEADER_WORDS + word]

    word = HEADER_WORDS + RECORD_WORDS
    for place in range(header.inputs + header.allocated):
        slot, dtype, dim, sizes = plan[word], plan[word + 1], plan[word + 2], words_at(given.data + 8 * (word + 3))
        word += 3 + dim
        if place < header.inputs:
            tensor = read(stack, place)
            require(tensor.dtype == dtype and tensor.dim == dim)
            for axis in range(dim):
                require(tensor.sizes[axis] == sizes[axis])
            record[slot] = tensor.data
        else:
            record[slot] = create(results, place - header.inputs, dtype, dim, sizes)
    launch_at(header.kernel, header.blocks, header.grain, record)

    # A parameter's gradient is summed for each block of tokens, and the blocks in one order on any number of threads.
    for _ in range(header.parameters):
        size, sums, gradient = plan[word], record[plan[word + 1]], record[plan[word + 2]]
        word += 3
        adding = passes.AddUp(width=size, blocks=header.blocks, sums=sums, gradient=gradient)
        launch(header.adding_kernel, -(-size // MOST_LANES), GRAIN // (header.blocks * MOST_LANES + 1), adding)

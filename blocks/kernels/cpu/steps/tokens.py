"""What the steps' kernels share: their arguments, blocks of tokens, and the softmax of a block's scores.

A kernel is built for the dtypes of its tokens and of its `number`s. No token's results depend on its neighbours.
"""

import math
from typing import Any, NamedTuple

from ...step_operators import OPERATORS
from ..simd import rows
from ..simd.llvm import inline, opaque
from ..simd.rows import lanes_of, span
from ..simd.vectors import exp, fma, total, where

BLOCK = 16  # Coefficients are worked out for this many tokens at once, one to a lane.
SUMS = {f"grad_{name}": f"{name}_sums" for name in ("query", "bias", "scale", "gain")}
"""For each parameter's gradient, the tensor that holds each block's part of it."""
_SIZES = "tokens entries width scratch_size length rounds group heads kv_heads"  # `length` counts a sequence's tokens.
_TENSORS = dict.fromkeys(name for operator in OPERATORS for name in (*operator.inputs, *operator.results))
FIELDS: dict[str, type] = dict.fromkeys([*_SIZES.split(), "turns", "scratch", *_TENSORS, *SUMS.values()], int)
FIELDS |= {"eps": float, "floor": float}
# A kernel's record. Tensors are given by their addresses, under their names in the operators.
Arguments: Any = NamedTuple("Arguments", FIELDS.items())  # type: ignore[misc]


@inline
def lanes(entry: int) -> Any:
    """The place of an entry's BLOCK numbers in a scratch row."""
    return span(entry * BLOCK, BLOCK)


@inline
def dot(token: Any, other: Any, width: int) -> float:
    sums, column = rows.zero_sums(token, 1), 0
    while column + lanes_of(token) <= width:
        at = rows.whole(token, 0, column)
        sums = fma(token[at], other[at], sums)
        column = opaque(column + lanes_of(token))
    if column < width:
        tail = rows.partial(token, 0, column, width - column)
        sums = fma(token[tail], other[tail], sums)
    return total(sums)


@inline
def softmax(scores: Any, count: int) -> None:
    """In place, over `count` entries."""
    highest = rows.zeros(scores, BLOCK) - math.inf
    for entry in range(count):
        highest = where(scores[lanes(entry)] >= highest, scores[lanes(entry)], highest)
    sums = rows.zeros(scores, BLOCK)
    for entry in range(count):
        scores[lanes(entry)] = exp(scores[lanes(entry)] - highest)
        sums = sums + scores[lanes(entry)]
    for entry in range(count):
        scores[lanes(entry)] = scores[lanes(entry)] / sums


@inline
def through_softmax(weights: Any, gradients: Any, count: int) -> None:
    """Turns the weights' gradients into the scores', in place."""
    mean = rows.zeros(weights, BLOCK)
    for entry in range(count):
        mean = fma(weights[lanes(entry)], gradients[lanes(entry)], mean)
    for entry in range(count):
        gradients[lanes(entry)] = weights[lanes(entry)] * (gradients[lanes(entry)] - mean)

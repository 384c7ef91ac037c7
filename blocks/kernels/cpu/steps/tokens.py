"""What the steps' kernels share: their arguments, blocks of tokens, and the softmax of a block's scores.

A kernel is built for the dtypes of its tokens and of its `number`s. No token's results depend on its neighbours.
"""

import math
from typing import Any, NamedTuple

from ..simd import rows
from ..simd.llvm import inline, opaque
from ..simd.rows import lanes_of, span
from ..simd.vectors import exp, fma, total, where

BLOCK = 16  # Coefficients are worked out for this many tokens at once, one to a lane.


class Arguments(NamedTuple):
    """Tensors are given by their addresses, under their names in the operators."""

    tokens: int
    entries: int
    width: int
    scratch_size: int
    eps: float = 0.0
    floor: float = 0.0
    rounds: int = 0
    group: int = 0
    heads: int = 0
    kv_heads: int = 0
    length: int = 0
    """The number of tokens in one sequence."""
    turns: int = 0
    scratch: int = 0
    streams: int = 0
    mixed: int = 0
    rows: int = 0
    read: int = 0
    branch: int = 0
    z: int = 0
    post: int = 0
    bias: int = 0
    scale: int = 0
    query: int = 0
    units: int = 0
    logits: int = 0
    gain: int = 0
    packed: int = 0
    queries: int = 0
    keys: int = 0
    values: int = 0
    halves: int = 0
    product: int = 0
    grad_streams: int = 0
    grad_mixed: int = 0
    grad_rows: int = 0
    grad_carried: int = 0
    grad_read: int = 0
    grad_branch: int = 0
    grad_z: int = 0
    grad_post: int = 0
    grad_bias: int = 0
    grad_scale: int = 0
    grad_query: int = 0
    grad_units: int = 0
    grad_logits: int = 0
    grad_gain: int = 0
    grad_packed: int = 0
    grad_queries: int = 0
    grad_keys: int = 0
    grad_values: int = 0
    grad_halves: int = 0
    grad_product: int = 0
    gain_sums: int = 0
    bias_sums: int = 0
    scale_sums: int = 0
    query_sums: int = 0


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

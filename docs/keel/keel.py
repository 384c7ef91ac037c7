"""Keel (arXiv 2601.19895): Norm(2N * x + F(Norm(x))) for N blocks.

The first block has a residual scale of 1, and its attention no outer norm.
"""

from blocks import Ordering, Position


def keel(at: Position) -> Ordering:
    if at.layer == 0:
        return Ordering(norm_in=True, norm_out=at.sublayer > 0)
    return Ordering(norm_in=True, norm_out=True, residual_scale=2 * at.depth)

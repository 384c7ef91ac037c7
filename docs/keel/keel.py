"""Keel (arXiv 2601.19895): Norm(2N * x + F(Norm(x))) for N blocks.

The paper's first block has a residual scale of 1, as here. It also leaves the outer norm off that block's attention.
This example keeps it, because both sublayers of a block share one Ordering.
"""

from blocks import Ordering, Position


def keel(at: Position) -> Ordering:
    return Ordering(norm_in=True, norm_out=True, residual_scale=1 if at.layer == 0 else 2 * at.depth)

from blocks import Ordering, Position


def leaky(at: Position, a: float) -> Ordering:
    return Ordering(norm_in=True, final_norm=True, residual_scale=a)

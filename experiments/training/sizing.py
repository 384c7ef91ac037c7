"""`model.parameters`: finds the width, and the feed-forward's, at which a model has that many parameters."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..errors import UserError

TOLERANCE = 0.03
MOST_STRETCH = 2
"""The feed-forward may be this many times wider or narrower, beside the width, than it was configured."""


class Widths(NamedTuple):
    dim: int
    ff_dim: int


def widths_for(target: int, count: Callable[[Widths], int], step: int, ratio: float) -> Widths:
    """Of the two widths around the target, take the one that keeps ff_dim / dim nearer to `ratio`.

    Args:
        count: Gives the number of parameters at some widths.
        step: The width must be a multiple of this.
    """
    count = functools.cache(count)

    def in_ratio(steps: int) -> Widths:
        return Widths(steps * step, max(round(ratio * steps * step), 1))

    def is_enough(steps: int) -> bool:
        return count(in_ratio(steps)) >= target or steps * step >= target

    most = 1
    while not is_enough(most):
        most *= 2
    above = bisect.bisect_left(range(most), True, lo=most // 2 + 1 if most > 1 else 1, key=is_enough)
    options = [_with_fitted_ff(in_ratio(steps), target, count) for steps in (above - 1, above) if steps]
    fitting = [widths for widths in options if abs(count(widths) / target - 1) <= TOLERANCE]
    if not fitting:
        nearest = " or ".join(f"model.parameters={count(widths)} at width {widths.dim}" for widths in options)
        raise UserError(f"no width in steps of {step} comes within {TOLERANCE:.0%} of it. The nearest is {nearest}.")
    return min(fitting, key=lambda own: (abs(math.log(own.ff_dim / own.dim / ratio)), abs(count(own) - target)))


def _with_fitted_ff(widths: Widths, target: int, count: Callable[[Widths], int]) -> Widths:
    for_each_feature = count(widths._replace(ff_dim=widths.ff_dim + 1)) - count(widths)
    if for_each_feature <= 0:  # A user's architecture need not take it.
        return widths
    fitted = widths.ff_dim + round((target - count(widths)) / for_each_feature)
    least, most = math.ceil(widths.ff_dim / MOST_STRETCH), widths.ff_dim * MOST_STRETCH
    return widths._replace(ff_dim=min(max(fitted, least), most))

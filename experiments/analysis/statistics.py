"""Student's paired test, what its interval allows us to say, and how many seeds would settle an open case."""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from .study import Row

ALPHA, POWER, MOST_SEEDS = 0.05, 0.8, 1000
Scores = dict[int, float]
"""By seed."""


class Verdict(NamedTuple):
    conclusion: str
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    detectable: float = math.nan
    seeds_needed: float = math.nan


def best_rate(by_rate: dict[float, Scores]) -> float:
    """Rates meet on the seeds that they share, or a rate that had only a lucky seed would beat one that had more."""
    best, *others = sorted(by_rate, key=lambda rate: -len(by_rate[rate]))
    for rate in others:
        own, leading = by_rate[rate], by_rate[best]
        if own and _mean_beside(own, leading) < _mean_beside(leading, own):
            best = rate
    return best


def _mean_beside(own: Scores, other: Scores) -> float:
    """Over the seeds that both have, or over all if they share none."""
    seeds = sorted(own.keys() & other.keys()) or list(own)
    return np.array([own[seed] for seed in seeds]).mean()


def verdict(row: Row, comparisons: int, margin: float) -> Verdict:
    """For a row of the summary."""
    if row.learned + row.errors < row.runs:
        return Verdict("failed")
    if not row.is_tested:
        return Verdict("baseline" if row.variant == row.baseline and not row.errors else "untested")
    return paired_test(row.difference, row.scatter, int(row.pairs), comparisons, margin)


def paired_test(mean: float, spread: float, seeds: int, comparisons: int, margin: float) -> Verdict:
    """The interval holds for all `comparisons` at once. A difference that lies within the margin counts as none."""
    error, (critical, shift) = spread / math.sqrt(seeds), _critical_values(seeds, comparisons)
    low, high = mean - critical * error, mean + critical * error
    p = 2 * special.stdtr(seeds - 1, -abs(mean) / error) if error else float(mean == 0)
    if -margin <= low and high <= margin:
        return Verdict("equal", low, high, p, shift * error)
    if high < 0 or low > 0:
        return Verdict("better" if high < 0 else "worse", low, high, p, shift * error)

    def is_enough(count: int) -> bool:
        return _chance_to_settle(abs(mean), spread, count, comparisons, margin) >= POWER

    counts = range(seeds + 1, MOST_SEEDS + 1)
    return Verdict(
        "undecided", low, high, p, shift * error, counts.start + bisect.bisect_left(counts, True, key=is_enough)
    )


@functools.cache
def _critical_values(seeds: int, comparisons: int) -> tuple[float, float]:
    """In standard errors: the difference that passes the test, and the true one that passes it with `POWER`."""
    critical = stats.t.isf(ALPHA / comparisons / 2, seeds - 1)
    # The square of a noncentral t is a noncentral F, which covers both tails.
    shift = optimize.brentq(lambda d: stats.ncf.sf(critical**2, 1, seeds - 1, d**2) - POWER, 0.1, 2 * critical + 2)
    return critical, shift


def _chance_to_settle(difference: float, spread: float, seeds: int, comparisons: int, margin: float) -> float:
    """The chance that the interval lies within the margin at both ends, or else excludes 0.

    An interval on the wrong side of 0 counts against it, so that luck alone adds nothing.
    """
    error, quantiles = spread / math.sqrt(seeds), (np.arange(200) + 0.5) / 200
    estimated_errors = error * np.sqrt(special.chdtri(seeds - 1, quantiles) / (seeds - 1))
    half_widths = _critical_values(seeds, comparisons)[0] * estimated_errors
    room = np.maximum(margin - half_widths, 0)

    def above(limits: np.ndarray) -> np.ndarray:
        return special.ndtr((difference - limits) / error)

    beyond = np.maximum(half_widths, room)
    return float(np.mean(above(-room) - above(room) + above(beyond) - (1 - above(-beyond))))

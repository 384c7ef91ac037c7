"""The search for a variant's learning rate. Each round is a function of the results so far, so a cut search resumes.

It widens until the best rate is neither the lowest nor the highest, refines until both neighbours of the best are
within a factor of 2, and then gives more seeds to the contenders.
"""

import itertools
import math
import statistics
from typing import NamedTuple

LOWEST_RATE, HIGHEST_RATE = 1e-6, 10.0
CLOSE = 0.04
"""Two rates this near in loss are not told apart by one seed: a run's own noise is about 0.02."""
CLIFF = 0.15
SEEDS = range(1_000_000, 1_000_100)
"""The pilot's own. No test takes one."""


class Trial(NamedTuple):
    loss: float
    learned: bool


Trials = dict[float, list[Trial]]
"""By rate, one for each pilot seed that it has had."""


def next_rates(trials: Trials, start: list[float], most_seeds: int) -> list[float]:
    """Return the learning rates to try next, or an empty list when the search is over."""
    if not trials:
        return sorted({*start, *([] if len(start) > 1 else _lower(start[0], 2) + _higher(start[0], 2))})
    return _widen(trials) or _refine(trials) or _contenders(trials, most_seeds)


def next_runs(by_choice: dict[str, Trials], start: list[float], most_seeds: int) -> list[tuple[str, float]]:
    """The same for several values of the tuned keys. Each gets its own rate, and then the close ones get more seeds."""
    if runs := [(name, rate) for name, own in by_choice.items() for rate in next_rates(own, start, most_seeds)]:
        return runs
    best = {name: own[best_rate(own)] for name, own in by_choice.items()}
    limit = min(map(mean_loss, best.values())) + CLOSE
    close = [name for name, own in best.items() if mean_loss(own) <= limit and own[0].learned]
    return [(name, best_rate(by_choice[name])) for name in close if len(close) > 1 and len(best[name]) < most_seeds]


def best_choice(by_choice: dict[str, Trials]) -> str:
    """The one with the lowest mean loss at its best rate, and of equal ones the first."""
    return min(by_choice, key=lambda name: min(map(mean_loss, by_choice[name].values())))


def best_rate(trials: Trials) -> float:
    """The lowest mean loss, and of equal ones the lowest rate."""
    return min(sorted(trials), key=lambda rate: mean_loss(trials[rate]))


def beside_a_cliff(trials: Trials, rate: float) -> bool:
    """Whether a neighbouring rate does far worse, or fails to learn where this one does."""
    if not all(trial.learned for trial in trials[rate]):
        return False
    others = [trials[neighbour] for neighbour in _neighbours(trials, rate)]
    return any(
        mean_loss(own) > mean_loss(trials[rate]) + CLIFF or not all(trial.learned for trial in own) for own in others
    )


def rates_below(trials: Trials, limit: float) -> tuple[float, float]:
    """The unbroken range of tried rates around the best one whose mean loss is below `limit`."""
    if not trials or mean_loss(trials[best := best_rate(trials)]) >= limit:
        return math.nan, math.nan
    failing = [rate for rate in trials if mean_loss(trials[rate]) >= limit]
    floor = max((rate for rate in failing if rate < best), default=0)
    ceiling = min((rate for rate in failing if rate > best), default=math.inf)
    inside = [rate for rate in trials if floor < rate < ceiling]
    return min(inside), max(inside)


def _widen(trials: Trials) -> list[float]:
    best, lowest, highest = best_rate(trials), min(trials), max(trials)
    # Where nothing learns, the losses are a plateau and the best of them points nowhere.
    lost = not any(trial.learned for own in trials.values() for trial in own)
    step = 4 if lost or len(trials) > 4 else 2
    rates = []
    if lost or best == lowest:
        rates += _lower(lowest, step)
    if lost or best == highest:
        rates += _higher(highest, step)
    if lost:  # The valley may also lie between two rates that the user gave.
        rates += [_between(low, high) for low, high in itertools.pairwise(sorted(trials)) if high > step * low]
    return rates


def _lower(rate: float, step: int) -> list[float]:
    return [_in_range(rate / step)] if rate > LOWEST_RATE else []


def _higher(rate: float, step: int) -> list[float]:
    return [_in_range(rate * step)] if rate < HIGHEST_RATE else []


def _in_range(rate: float) -> float:
    return min(max(rate, LOWEST_RATE), HIGHEST_RATE)


def _refine(trials: Trials) -> list[float]:
    best, rates = best_rate(trials), []
    for neighbour in _neighbours(trials, best):
        low, high = sorted([best, neighbour])
        if high > 2 * low:
            rates.append(_between(low, high))
    return rates


def _between(low: float, high: float) -> float:
    return 2 * low if high == 4 * low else float(f"{math.sqrt(low * high):.2g}")


def _contenders(trials: Trials, most_seeds: int) -> list[float]:
    """Seeds go where the choice is close, and beside a cliff, where one run may have been lucky."""
    best = best_rate(trials)
    limit = mean_loss(trials[best]) + CLOSE
    close = [rate for rate in sorted(trials) if mean_loss(trials[rate]) <= limit and trials[rate][0].learned]
    if len(close) < 2 and not beside_a_cliff(trials, best):
        return []
    return [rate for rate in close if len(trials[rate]) < most_seeds]


def _neighbours(trials: Trials, rate: float) -> list[float]:
    lower, higher = (
        sorted(other for other in trials if other < rate),
        sorted(other for other in trials if other > rate),
    )
    return lower[-1:] + higher[:1]


def mean_loss(trials: list[Trial]) -> float:
    return statistics.fmean(trial.loss for trial in trials)

"""Finds the pairs of variants that change places between two settings."""

import itertools
from typing import NamedTuple

from . import statistics
from .records import SummaryRow, frame
from .study import Study


class Flip(NamedTuple):
    leader: str
    other: str
    lead: float
    first: str
    lag: float
    second: str


def find_flips(study: Study, summary: list[SummaryRow]) -> dict[tuple[str, ...], list[Flip]]:
    """By the keys in which the two settings differ: one key, unless there are only two settings.

    The gap must be distinguishable in both.
    """
    if len(study.settings) < 2:
        return {}
    gaps, values = statistics.distinguishable_gaps(frame(study.compared), summary), study.settings
    by_keys: dict[tuple[str, ...], list[Flip]] = {}
    for first, second in itertools.combinations(gaps, 2):
        changed = tuple(key for key in values[first] if values[first][key] != values[second][key])
        if len(changed) > 1 and len(gaps) > 2:
            continue
        for (leader, other), lead in gaps[first].items():
            if lag := gaps[second].get((other, leader)):
                by_keys.setdefault(changed, []).append(Flip(leader, other, lead, first, lag, second))
    return by_keys

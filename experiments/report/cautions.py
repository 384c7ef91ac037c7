"""What a reader must know before trusting the summary: one caution for each kind, which groups its cases."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ..training import repeats
from . import statistics
from .sources import Study

SHOWN = 4


class Flip(NamedTuple):
    leader: str
    other: str
    lead: float
    first: str
    lag: float
    second: str


def cautions(study: Study, summary: pd.DataFrame) -> list[str]:
    return [*_about_the_runs(study), *_about_the_data(study), *about_the_rates(summary), *flips(study.runs, summary)]


def some(cases: list[str], separator: str = ", ", shown: int = SHOWN) -> str:
    more = f"{separator}and {len(cases) - shown} more" if len(cases) > shown else ""
    return separator.join(cases[:shown]) + more


def _about_the_runs(study: Study) -> Iterator[str]:
    runs = study.runs
    if study.unfinished:
        yield f"This sweep is unfinished: {study.unfinished} of {len(study.plan.runs)} planned runs have no result."
    if study.unread:
        yield f"Left out: {some([str(problem).rstrip('.') for problem in study.unread], '; ', shown=10)}."
    if failed := (runs.status == "failed").sum():
        yield f"{failed} of {len(runs)} runs failed with an error and have no loss. runs.csv gives each error."
    mixed = []
    for library in dict.fromkeys(name for versions in runs.versions for name in versions):
        counts = Counter(versions.get(library, "unknown") for versions in runs.versions)
        if len(counts) > 1:
            mixed.append(f"{library} {some([f'{version} ({count})' for version, count in counts.most_common()])}")
    if mixed:
        yield f"These runs were made with different library versions, and are pooled: {'; '.join(mixed)}."


def _about_the_data(study: Study) -> Iterator[str]:
    names = dict(zip(study.runs.text_key, study.runs.text_name, strict=True))
    shares = {names[key]: facts.repeated_share for key, facts in study.texts.items() if facts}
    if repeating := {name: share for name, share in shares.items() if share >= repeats.NOTABLE}:
        yield repeats.caution(some(list(repeating)), min(repeating.values()))
    if gone := sorted({names[key] for key, facts in study.texts.items() if not facts}):
        yield f"The data could not be checked, because it has moved or changed: {some(gone)}."


def about_the_rates(summary: pd.DataFrame) -> Iterator[str]:
    if len(edge := summary[summary.at_edge]):
        yield f"The best rate is at the grid's edge for {_cases(edge, summary)}. Widen optim.lr."
    if (summary.rates == 1).any():
        yield "Where only one rate was tried, it may suit one variant more than another."


def _cases(rows: pd.DataFrame, summary: pd.DataFrame) -> str:
    """Variants with their rates, by setting if there are few."""
    if summary.setting.nunique() == 1:
        return some([f"{row.variant} ({row.lr:g})" for row in rows.itertuples()], shown=2 * SHOWN)
    if rows.setting.nunique() <= 2:
        by_setting = rows.groupby("setting", sort=False)
        return "; ".join(f"{_cases(own, own)} with {setting}" for setting, own in by_setting)
    counts = rows.variant.value_counts()
    return some([f"{variant} in {count} of {summary.setting.nunique()} settings" for variant, count in counts.items()])


def flips(runs: pd.DataFrame, summary: pd.DataFrame) -> Iterator[str]:
    """Pairs that change places between two settings that differ in one key, by gaps distinguishable in both."""
    gaps = statistics.distinguishable_gaps(runs, summary)
    values = dict(zip(runs.setting, runs.setting_values, strict=True))
    by_key: dict[str, list[Flip]] = {}
    for first, second in itertools.combinations(gaps, 2):
        changed = [key for key in values[first] if values[first][key] != values[second][key]]
        if len(changed) > 1 and len(gaps) > 2:
            continue
        for (leader, other), lead in gaps[first].items():
            if lag := gaps[second].get((other, leader)):
                by_key.setdefault(" and ".join(changed), []).append(Flip(leader, other, lead, first, lag, second))
    if not by_key:
        return
    counts = [
        f"with {key} for {len({frozenset((flip.leader, flip.other)) for flip in found})}"
        for key, found in by_key.items()
    ]
    variants = summary.variant.nunique()
    most = max(itertools.chain(*by_key.values()), key=lambda flip: min(flip.lead, flip.lag))
    yield (
        f"The ranking flips {', '.join(counts)} of {variants * (variants - 1) // 2} pairs. Most of all, "
        f"{most.leader} leads {most.other} by {most.lead:.3f} with {most.first}, "
        f"and trails it by {most.lag:.3f} with {most.second}."
    )

"""What a reader must know before trusting the summary: one caution for each kind, which groups its cases."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from ..analysis import statistics, texts
from ..analysis.pilot import CLIFF
from ..analysis.study import Study
from ..analysis.yardsticks import COUNTS, Yardsticks
from ..display import some


class Flip(NamedTuple):
    leader: str
    other: str
    lead: float
    first: str
    lag: float
    second: str


def cautions(study: Study, summary: pd.DataFrame, yardsticks: Yardsticks, margin: float) -> list[str]:
    return [
        *study.notes,
        *_about_the_runs(study),
        *_about_the_data(study),
        *_about_twins(study.compared, summary),
        *_about_the_margin(summary, margin),
        *_about_the_yardsticks(summary, yardsticks),
        *(about_the_rates(summary) if study.has_rates else []),
        *flips(study.compared, summary),
    ]


def _about_the_runs(study: Study) -> Iterator[str]:
    runs = study.runs
    if study.unfinished:
        yield f"This sweep is unfinished: {study.unfinished} of {len(study.plan.runs)} planned runs have no result."
    if searching := sum(tuning.lr is None for tuning in study.plan.tunings.values()):
        yield f"{searching} of {len(study.plan.tunings)} pilots are unfinished, so their variants are not tested yet."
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
    yield from texts.cautions({names[key]: facts.repeated_share for key, facts in study.texts.items() if facts})
    if gone := sorted({names[key] for key, facts in study.texts.items() if not facts}):
        yield f"The data could not be counted or checked for repeats, because it has moved or changed: {some(gone)}."


def _about_twins(runs: pd.DataFrame, summary: pd.DataFrame) -> Iterator[str]:
    """An ordering that a model ignores, or a swept key that never reaches it, leaves every loss as it was."""
    learned = summary.loc[summary.learned == summary.runs, ["setting", "variant", "lr"]]
    if learned.empty:
        return
    tested = statistics.tested_runs(runs).merge(learned).sort_values("seed")
    by_losses: dict[tuple[float, ...], list[str]] = {}
    for (setting, variant), losses in tested.groupby(["setting", "variant"]).val_loss:
        where = f" with {setting}" if summary.setting.nunique() > 1 else ""
        by_losses.setdefault(tuple(losses), []).append(variant + where)
    if twins := [f"{first} = {other}" for first, *others in by_losses.values() for other in others]:
        yield f"These have the very same losses, so what tells them apart had no effect: {some(twins, '; ', shown=2)}."


def _about_the_margin(summary: pd.DataFrame, margin: float) -> Iterator[str]:
    lowest = summary.loss[summary.conclusion == "equal"].abs().min()
    if margin > lowest / 10:
        yield f'A margin of {margin:g} is wide beside a loss of {lowest:.2g}, so "equal" is weak. Set report.margin.'


def _about_the_yardsticks(summary: pd.DataFrame, yardsticks: Yardsticks) -> Iterator[str]:
    behind_counts, behind_one_block = [], []
    for setting, rows in summary.dropna(subset="loss").groupby("setting", sort=False):
        own, leader = yardsticks.get(setting, {}), rows.iloc[0]
        where = f" with {setting}" if summary.setting.nunique() > 1 else ""
        if unbeaten := [f"{name} ({own[name]:.3f})" for name in COUNTS if name in own and own[name] <= leader.loss]:
            behind_counts.append(f"{leader.variant} ({leader.loss:.3f}) against {' and '.join(unbeaten)}{where}")
        for base in rows[(rows.variant == rows.baseline) & (rows.loss > own.get("one_block", math.inf))].itertuples():
            behind_one_block.append(f"{base.loss:.3f} against {own['one_block']:.3f}{where}")
    if behind_counts:
        yield (
            f"The leader does not beat the counts: {some(behind_counts, '; ', shown=2)}. "
            "The ranking may reward whatever does least. Train longer or deeper, on the recipe of experiment=compare."
        )
    if behind_one_block:
        yield f"The baseline does not beat one block, so depth is not at work: {some(behind_one_block, '; ', shown=2)}."


def about_the_rates(summary: pd.DataFrame) -> Iterator[str]:
    if len(edge := summary[summary.at_edge & ~summary.tuned]):
        yield f"The best rate is at the grid's edge for {_cases(edge, summary)}. Widen the grid of rates."
    if len(edge := summary[summary.at_edge & summary.tuned]):
        yield f"The pilot reached the edge of the rates that it may try for {_cases(edge, summary)}."
    if len(cliffs := summary[summary.cliff & summary.tuned]):
        yield (
            f"A cliff lies beside the chosen rate of {_cases(cliffs, summary)}: a neighbouring rate is over "
            f"{CLIFF} worse, or fails to learn. Losses there can be skewed, which makes the intervals too narrow."
        )
    if (summary.rates == 1).any():
        yield "Where only one rate was tried, it may suit one variant more than another."


def _cases(rows: pd.DataFrame, summary: pd.DataFrame) -> str:
    """Variants with their rates, by setting if there are few."""
    if summary.setting.nunique() == 1:
        return some([f"{row.variant} ({row.lr:g})" for row in rows.itertuples()], shown=8)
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

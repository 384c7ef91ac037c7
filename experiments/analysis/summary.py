"""summary.csv: each variant's statistics, what they allow us to conclude, and what it costs."""

import dataclasses
import math

import pandas as pd

from . import pilot, statistics
from .records import RunRecord, SummaryRow, every_comparison, frame
from .study import Study
from .yardsticks import Yardsticks

KEY_COLUMNS = {"text": "data.path", "held_out": "data.val_path"}
_FIELDS = [field.name for field in dataclasses.fields(SummaryRow)]
PUBLISHED = _FIELDS[: _FIELDS.index("pairs")]
COMPARED = ["setting", "variant", *_FIELDS[_FIELDS.index("baseline") : _FIELDS.index("cliff")]]
Scored = tuple[RunRecord, float]


def summarize(study: Study, yardsticks: Yardsticks, margin: float) -> list[SummaryRow]:
    """One row for each setting and variant, against the first baseline and best first."""
    runs = frame(study.compared)
    table = statistics.summarize(runs, study.baseline, *study.further_baselines)
    comparisons = int(table.p.count())
    runs_of: dict[tuple[str, str], list[Scored]] = {}
    for run, score in zip(study.compared, statistics.scored(runs).score, strict=True):
        runs_of.setdefault((run.setting, run.variant), []).append((run, score))

    rows: dict[tuple[str, str], SummaryRow] = {}
    for values in table.to_dict("records"):
        own = runs_of[values["setting"], values["variant"]]
        tested = [run for run, _ in own if run.role == "test" and run.lr == values["lr"]]
        row = SummaryRow(**values, example=tested[0])
        row.conclusion = statistics.conclusion(row, margin)
        if row.conclusion == "undecided":
            row.seeds_needed = statistics.seeds_needed(row, comparisons, margin)
        trials = _trials([scored for scored in own if scored[0].role == "pilot"] or own)
        row.cliff = row.lr in trials and pilot.beside_a_cliff(trials, row.lr)
        row.lowest_lr, row.highest_lr = _rates_below(trials, yardsticks.get(row.setting, {}).get("pairs", -math.inf))
        row.lowest_tried, row.highest_tried = min(trials, default=math.nan), max(trials, default=math.nan)
        row.parameters = next((run.parameters for run, _ in own if run.parameters is not None), None)
        # The median, because a worker's first run also loads the libraries.
        row.seconds = pd.Series([run.seconds for run in tested]).dropna().median()
        if row.baseline_place:
            rows[row.setting, row.variant].further.append(row)
        else:
            rows[row.setting, row.variant] = row
    return list(rows.values())


def as_table(rows: list[SummaryRow]) -> pd.DataFrame:
    table = pd.DataFrame([[getattr(row, name) for name in PUBLISHED] for row in rows], columns=PUBLISHED)
    keys = [row.example.variant_values | row.example.setting_values for row in rows]
    by_key = pd.DataFrame(keys, dtype=object).rename(columns=KEY_COLUMNS)
    if any(row.example.choice for row in rows):
        by_key["choice"] = [row.example.choice for row in rows]
    return pd.concat([table.astype({"seeds_needed": "Int64", "parameters": "Int64"}), by_key], axis=1)


def comparisons_table(rows: list[SummaryRow]) -> pd.DataFrame:
    compared = [row for row in every_comparison(rows) if row.variant != row.baseline]
    table = pd.DataFrame([[getattr(row, name) for name in COMPARED] for row in compared], columns=COMPARED)
    return table.astype({"seeds_needed": "Int64"})


def _trials(runs: list[Scored]) -> pilot.Trials:
    trials: pilot.Trials = {}
    for run, score in runs:
        if not math.isnan(score):
            trials.setdefault(run.lr, []).append(pilot.Trial(score, run.status == "learned"))
    return trials


def _rates_below(trials: pilot.Trials, limit: float) -> tuple[float, float]:
    """The unbroken range of tried rates around the best one whose mean loss is below `limit`."""
    if not trials or pilot.mean_loss(trials[best := pilot.best_rate(trials)]) >= limit:
        return math.nan, math.nan
    failing = [rate for rate in trials if pilot.mean_loss(trials[rate]) >= limit]
    floor = max((rate for rate in failing if rate < best), default=0)
    ceiling = min((rate for rate in failing if rate > best), default=math.inf)
    inside = [rate for rate in trials if floor < rate < ceiling]
    return min(inside), max(inside)

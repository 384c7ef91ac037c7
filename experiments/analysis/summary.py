"""summary.csv: each variant's statistics, what they allow us to conclude, and what it costs."""

import math
from typing import Any

import pandas as pd

from . import pilot, statistics
from .study import Study
from .yardsticks import Yardsticks

KEY_COLUMNS = {"text": "data.path", "held_out": "data.val_path"}
ADDED = ["conclusion", "seeds_needed", "cliff", "lowest_lr", "highest_lr", "parameters", "seconds"]
FOR_THE_ANSWER = ["tuned", "lowest_tried", "highest_tried"]
UNPUBLISHED = ["pairs", "errors", *FOR_THE_ANSWER]


def summarize(study: Study, yardsticks: Yardsticks, margin: float) -> pd.DataFrame:
    runs = study.compared
    summary = statistics.summarize(runs, study.baseline)
    comparisons = int(summary.p.count())
    runs_of: dict[tuple[str, str], list[Any]] = {}
    for run in statistics.scored(runs).itertuples():
        runs_of.setdefault((run.setting, run.variant), []).append(run)

    rows, keys = [], []
    for row in summary.itertuples():
        own = runs_of[row.setting, row.variant]
        tested = [run for run in own if run.role == "test" and run.lr == row.lr]
        pilots = [run for run in own if run.role == "pilot"]
        trials = _trials(pilots or own)
        conclusion = statistics.conclusion(row, margin)
        lowest, highest = _rates_below(trials, yardsticks.get(row.setting, {}).get("pairs", -math.inf))
        rows.append(
            {
                "conclusion": conclusion,
                "seeds_needed": statistics.seeds_needed(row, comparisons, margin)
                if conclusion == "undecided"
                else None,
                "cliff": row.lr in trials and pilot.beside_a_cliff(trials, row.lr),
                "lowest_lr": lowest,
                "highest_lr": highest,
                "parameters": next((run.parameters for run in own if pd.notna(run.parameters)), None),
                # The median, because a worker's first run also loads the libraries.
                "seconds": pd.Series([run.seconds for run in tested]).dropna().median(),
                "tuned": pd.notna(own[0].chosen_lr),
                "lowest_tried": min(trials, default=math.nan),
                "highest_tried": max(trials, default=math.nan),
            }
        )
        keys.append(own[0].variant_values | own[0].setting_values)
    added = pd.DataFrame(rows, columns=ADDED + FOR_THE_ANSWER)
    added = added.astype({"seeds_needed": "Int64", "parameters": "Int64", "cliff": bool, "tuned": bool})
    by_key = pd.DataFrame(keys, dtype=object).rename(columns=KEY_COLUMNS)
    return pd.concat([summary, added, by_key], axis=1)


def _trials(runs: list[Any]) -> pilot.Trials:
    trials: pilot.Trials = {}
    for run in runs:
        if not math.isnan(run.score):
            trials.setdefault(run.lr, []).append(pilot.Trial(run.score, run.learned))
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

"""The simplest things that could match a result: tables of counts, and the baseline with one block."""

import pandas as pd

from . import statistics
from .study import Study

COUNTS = ("frequencies", "pairs", "triples")
Yardsticks = dict[str, dict[str, float]]
"""Losses by setting and name."""


def measure(study: Study) -> Yardsticks:
    if study.elsewhere:
        return {}
    tested = statistics.scored(statistics.tested_runs(study.runs))
    by_tuning = tested.groupby("tuning").score.mean().dropna().to_dict()
    found: Yardsticks = {}
    for run in study.compared.drop_duplicates(["setting", "variant"]).itertuples():
        facts = study.texts[run.text_key]
        own = found.setdefault(run.setting, dict(facts.count_losses) if facts else {})
        if not facts and pd.notna(run.frequency_loss):
            own["frequencies"] = run.frequency_loss
        if run.one_block in by_tuning:
            own["one_block"] = by_tuning[run.one_block]
    return found


def as_table(yardsticks: Yardsticks) -> pd.DataFrame:
    rows = [(setting, name, loss) for setting, own in yardsticks.items() for name, loss in own.items()]
    return pd.DataFrame(rows, columns=["setting", "name", "loss"])

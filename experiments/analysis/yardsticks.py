"""The simplest things that could match a result: tables of counts, and the baseline with one block."""

import pandas as pd

from . import statistics
from .records import frame
from .study import Study, tested

COUNTS = ("frequencies", "pairs", "triples")
Yardsticks = dict[str, dict[str, float]]
"""Losses by setting and name."""


def measure(study: Study) -> Yardsticks:
    if study.elsewhere:
        return {}
    runs = tested([run for run in study.runs if not run.is_passed_over])
    scores = statistics.scored(frame(runs)).assign(search=[run.search for run in runs])
    by_search = scores.groupby("search").score.mean().to_dict()
    found: Yardsticks = {}
    for run in study.searched:
        facts = study.texts[run.text_key]
        own = found.setdefault(run.setting, dict(facts.count_losses) if facts else {})
        if not facts and pd.notna(run.frequency_loss):
            own["frequencies"] = run.frequency_loss
    for setting, run in study.with_one_block.items():
        found[setting]["one_block"] = by_search[run.one_block]
    return found


def as_table(study: Study, yardsticks: Yardsticks) -> pd.DataFrame:
    rows = [
        (setting, name, loss, study.with_one_block[setting].variant if name == "one_block" else None)
        for setting, own in yardsticks.items()
        for name, loss in own.items()
    ]
    return pd.DataFrame(rows, columns=["setting", "name", "loss", "variant"])

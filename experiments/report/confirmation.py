"""Commands that run a grid's leaders and baseline again on fresh seeds, each at its best rate, into one new report."""

import shlex
from pathlib import Path

import pandas as pd

from ..analysis.variants import Variant

FRESH_SEEDS, LEADERS = 8, 2
REPLACED = ("seed=", "out=", "report.baseline=")


def commands(out: Path, runs: pd.DataFrame, summary: pd.DataFrame) -> list[str]:
    """None where a pilot chose the rates, since the tested seeds were fresh already."""
    if summary.variant.nunique() < 2:
        return []
    first = runs.seed[runs.role == "test"].max() + 1
    seeds = ",".join(map(str, range(first, first + FRESH_SEEDS)))
    example = {(run.setting, run.variant, run.lr): run for run in runs[::-1].itertuples()}
    found = []
    for _, rows in summary[(summary.learned > 0) & ~summary.tuned].groupby("setting", sort=False):
        leaders = rows.head(LEADERS)
        chosen = pd.concat([rows[rows.variant == rows.baseline], leaders[leaders.variant != leaders.baseline]])
        for row in chosen.itertuples():
            run = example[row.setting, row.variant, row.lr]
            words = [word for word in run.arguments if not word.lstrip("+").startswith(REPLACED)]
            if row.variant == row.baseline:
                words.append(f"report.baseline={Variant(run.ordering, run.norm).name}")
            found.append(shlex.join(["addnorm", *words, f"seed={seeds}", f"out={out / 'confirm'}"]))
    return found

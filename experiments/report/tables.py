"""The report's CSV files. docs/experiments.md describes their columns."""

import pandas as pd

from ..analysis.study import Study
from ..analysis.summary import Yardsticks
from ..store.files import as_csv

RUNS = "ordering norm depth lr seed status val_loss initial_loss frequency_loss seconds error init warmup_steps"
OF_A_TABLE = "ordering norm depth lr seed status val_loss initial_loss seconds error variant setting stage parameters"
COMPARED = "baseline difference low high p detectable conclusion seeds_needed"
SUMMARY = (
    f"lr learned runs loss spread sensitivity rates at_edge {COMPARED} cliff lowest_lr highest_lr parameters seconds"
)


def as_files(study: Study, summary: pd.DataFrame, yardsticks: Yardsticks) -> dict[str, bytes]:
    runs, summary = _typed(study.runs), _typed(summary).astype({"seeds_needed": "Int64"})
    firsts = summary[summary.place == 0]
    keys = [own | setting for own, setting in zip(firsts.variant_values, firsts.setting_values, strict=True)]
    by_key = _spread(keys, firsts).rename(columns={"text": "data.path", "held_out": "data.val_path"})
    choices = [firsts.choice] if firsts.choice.any() else []
    tables = {
        "summary": pd.concat([firsts[f"setting variant {SUMMARY}".split()], by_key, *choices], axis=1),
        "comparisons": summary.loc[summary.variant != summary.baseline, f"setting variant {COMPARED}".split()],
    }
    if study.elsewhere:
        tables["runs"] = runs.reindex(columns=OF_A_TABLE.split())
    else:
        labels = runs[["variant", "setting", "run", "stage", "parameters"]]
        labels = labels.assign(stage=runs.stage.mask(runs.is_yardstick, "yardstick"))
        parts = [runs[RUNS.split()], _spread(list(runs.published), runs), labels, _spread(list(runs.derived), runs)]
        shallow = dict(firsts.loc[firsts.has_one_block, ["setting", "variant"]].to_numpy())
        rows = [
            (setting, name, loss, shallow.get(setting) if name == "one_block" else None)
            for setting, own in yardsticks.items()
            for name, loss in own.items()
        ]
        tables["runs"] = pd.concat(parts, axis=1)
        tables["yardsticks"] = pd.DataFrame(rows, columns=["setting", "name", "loss", "variant"])
    return {f"{name}.csv": as_csv(table.astype(object)) for name, table in tables.items()}


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(lr=table.lr.where(table.lr > 0)).astype({"parameters": "Int64"})


def _spread(values: list[dict[str, object]], like: pd.DataFrame) -> pd.DataFrame:
    """A column for each key."""
    return pd.DataFrame(values, like.index, dtype=object)

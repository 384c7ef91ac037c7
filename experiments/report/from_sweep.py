"""Reads a sweep's folder into one table, in which only runs that differ in nothing but seed and rate share labels.

A *variant* is an ordering with a norm. A *setting* is everything else: initialisation, depth, warm-up, text and so on.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import Damaged, UserError
from ..store import names
from ..store.plan import Plan, TextFacts, read_plan
from ..store.runs import Run, load_tables, read_runs
from . import texts
from .variants import GROUPS, Variant, choose_baseline, labels, varying_keys, with_planned

ALWAYS_NAMED = ["model.init", "model.depth", "optim.warmup_steps"]
OUTCOME = ["status", "val_loss", "initial_loss", "frequency_loss", "seconds", "error"]
UNPUBLISHED = ["arguments", "setting_values", "text_key", "text_name", "versions", "tables"]
"""The columns that runs.csv leaves out."""


@dataclass
class Study:
    """All that a report is made from."""

    runs: pd.DataFrame
    baseline: str
    plan: Plan = field(default_factory=Plan)
    texts: dict[str, TextFacts | None] = field(default_factory=dict)
    """By `text_key`. None where the data could not be read again."""
    unread: list[UserError] = field(default_factory=list)
    unfinished: int = 0


def read_sweep(out: Path, baseline: str | None, start: Path) -> Study:
    """`start` is the folder in which the runs' data is looked for."""
    unread: list[UserError] = []
    try:
        plan = read_plan(out)
    except Damaged as damage:
        plan, unread = Plan(), [damage]
    runs, problems = read_runs(out, plan.runs)
    if not runs:
        reason = problems[0] if problems else "Give out= the folder of a sweep"
        raise UserError(f"{out} holds no finished training run. {reason}.")
    unread += problems
    for run in runs:
        unread += load_tables(run)

    newest_first = sorted(runs, key=lambda run: -(run.folder / "result.json").stat().st_mtime)
    variants = [Variant.of(run.result.settings) for run in newest_first]
    if plan.baseline and not baseline:  # An unfinished sweep may have no run of its baseline yet.
        baseline, variants = plan.baseline, with_planned(variants, plan.variants)
    labelled = labels(variants)
    examples = {texts.key(run.result.settings): run.result for run in runs}
    return Study(
        runs=_table(out, runs, labelled),
        baseline=labelled[choose_baseline(baseline, variants)],
        plan=plan,
        texts={key: plan.texts.get(key) or texts.measure_again(result, start) for key, result in examples.items()},
        unread=unread,
        unfinished=sum(not (out / folder / "result.json").exists() for folder in plan.runs),
    )


def _table(out: Path, runs: list[Run], labelled: dict[Variant, str]) -> pd.DataFrame:
    settings = [names.flattened(run.result.settings) for run in runs]
    swept = [key for key in varying_keys(settings) if key not in ("seed", "optim.lr") and not key.startswith(GROUPS)]
    named = ALWAYS_NAMED + [key for key in swept if key not in ALWAYS_NAMED]
    text_names = {run.result.settings["data"]["sha256"]: Path(run.result.data_path or "default").name for run in runs}
    rows = []
    for run, flat in zip(runs, settings, strict=True):
        values: dict[str, Any] = {key: flat.get(key) for key in named}
        if sha256 := values.pop("data.sha256", None):
            values["text"] = f"{text_names[sha256]}@{sha256[:8]}"
        rows.append(
            {
                "ordering": flat["ordering.name"],
                "norm": flat["norm.name"],
                "depth": flat["model.depth"],
                "lr": flat["optim.lr"],
                "seed": flat["seed"],
                **{key: getattr(run.result, key) for key in OUTCOME},
                "init": flat["model.init"],
                "warmup_steps": flat["optim.warmup_steps"],
                **{key: value for key, value in values.items() if key not in ALWAYS_NAMED},
                "variant": labelled[Variant.of(run.result.settings)],
                "setting": ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items()),
                "run": os.path.relpath(run.folder, out),
                "arguments": run.result.arguments,
                "setting_values": values,
                "text_key": texts.key(run.result.settings),
                "text_name": run.result.data_path or "the default text",
                "versions": run.result.versions,
                "tables": run.tables,
            }
        )
    table = pd.DataFrame(rows).astype({"val_loss": float, "initial_loss": float, "frequency_loss": float})
    return table.sort_values(["init", "depth", "warmup_steps", "setting", "variant", "lr", "seed"], ignore_index=True)

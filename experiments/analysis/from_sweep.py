"""Reads a sweep's folder into a study, in which only runs that differ in nothing but seed and rate share labels."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import Damaged, UserError
from ..store import names
from ..store.plan import Plan, Tuning, read_plan
from ..store.runs import Run, load_tables, read_runs
from . import pilot, texts
from .study import Study
from .variants import GROUPS, Variant, choose_baseline, labels, short, varying_keys, with_planned

ALWAYS_NAMED = ["model.init", "model.depth", "optim.warmup_steps"]
OUTCOME = ["status", "val_loss", "initial_loss", "frequency_loss", "seconds", "error"]


def read(out: Path, baseline: str | None, start: Path) -> Study:
    """`start` is the folder in which the runs' data is looked for."""
    unread: list[UserError] = []
    try:
        plan = read_plan(out)
    except Damaged as damage:
        plan, unread = Plan(), [damage]
    runs, problems = read_runs(out, plan.runs)
    if not runs:
        reason = str(problems[0]).rstrip(".") if problems else "Give out= the folder of a sweep"
        raise UserError(f"{out} holds no finished training run. {reason}.")
    unread += problems
    for run in runs:
        unread += load_tables(run)

    newest_first = sorted(runs, key=lambda run: -(run.folder / "result.json").stat().st_mtime)
    variants = [Variant.of(run.result.settings) for run in newest_first]
    if not baseline and (plan.baseline or plan.tunings):  # An unfinished sweep may have no run of its baseline yet.
        baseline, variants = plan.baseline, with_planned(variants, plan.variants)
    labelled = labels(variants)
    examples = {texts.key(run.result.settings): run.result for run in runs}
    notes = []
    if not plan.tunings and any(run.result.in_comparison for run in runs):
        notes.append("sweep.json has no record of this comparison's pilots. Run its command again to restore it.")
    return Study(
        notes=notes,
        runs=_table(out, runs, labelled, plan),
        baseline=labelled[choose_baseline(baseline, variants)],
        plan=plan,
        texts={key: plan.texts.get(key) or texts.measure_again(result, start) for key, result in examples.items()},
        unread=unread,
        unfinished=sum(not (out / folder / "result.json").exists() for folder in plan.runs),
    )


def _table(out: Path, runs: list[Run], labelled: dict[Variant, str], plan: Plan) -> pd.DataFrame:
    settings = [names.flattened(run.result.settings) for run in runs]
    swept = _swept_keys(settings)
    named = ALWAYS_NAMED + [key for key in swept if key not in ALWAYS_NAMED and not key.startswith(GROUPS)]
    file_names = _file_names(runs)
    rows = []
    for run, flat in zip(runs, settings, strict=True):
        values = _setting_values(flat, named, file_names)
        # `model.init` does not reach another architecture. If it was swept, its label has to tell the settings apart.
        is_labelled = "architecture.name" not in flat or "model.init" in swept
        in_label = {key: value for key, value in values.items() if key != "model.init" or is_labelled}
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
                "setting": ", ".join(f"{short(key)}={value}" for key, value in in_label.items()),
                "run": os.path.relpath(run.folder, out),
                **_part_in_a_comparison(run, plan),
                "parameters": run.result.parameters,
                "arguments": run.result.arguments,
                "setting_values": values,
                "variant_values": {
                    "ordering": flat["ordering.name"],
                    "norm": flat["norm.name"],
                    **{key: flat.get(key) for key in swept if key.startswith(GROUPS)},
                },
                "text_key": texts.key(run.result.settings),
                "text_name": texts.name(run.result),
                "versions": run.result.versions,
                "tables": run.tables,
            }
        )
    numbers = dict.fromkeys(["val_loss", "initial_loss", "frequency_loss", "chosen_lr"], float)
    table = pd.DataFrame(rows).astype(numbers | {"parameters": "Int64"})
    return table.sort_values(["init", "depth", "warmup_steps", "setting", "variant", "lr", "seed"], ignore_index=True)


def _swept_keys(settings: list[dict[str, Any]]) -> list[str]:
    """The keys that vary. The argument of an ordering, say, counts only if it varies among orderings of one name."""
    groups = (*GROUPS, "architecture.")
    keys = [key for key in varying_keys(settings) if key not in ("seed", "optim.lr") and not key.startswith(groups)]
    if any("architecture.name" in flat for flat in settings):
        keys.append("architecture.name")
    for group in groups:
        for name in dict.fromkeys(flat.get(f"{group}name") for flat in settings):
            namesakes = [flat for flat in settings if flat.get(f"{group}name") == name]
            keys += [key for key in varying_keys(namesakes) if key.startswith(group) and key not in keys]
    return keys


def _file_names(runs: list[Run]) -> dict[str, str]:
    """One label for each content, under whatever names it was read."""
    found = {}
    for run in runs:
        data = run.result.settings["data"]
        for sha256, path in (data["sha256"], run.result.data_path), (data.get("val_sha256"), run.result.val_path):
            if sha256:
                found[sha256] = f"{Path(path or 'default').name}@{sha256[:8]}"
    return found


def _setting_values(flat: dict[str, Any], keys: list[str], file_names: dict[str, str]) -> dict[str, Any]:
    values = {key: flat.get(key) for key in keys}
    if "data.sha256" in values:
        values["text"] = file_names[str(values.pop("data.sha256"))]
    if "data.val_sha256" in values:
        values["held_out"] = file_names.get(str(values.pop("data.val_sha256")), "last tenth")
    if "architecture.name" in values:
        values["architecture"] = values.pop("architecture.name") or "transformer"
    return values


def _part_in_a_comparison(run: Run, plan: Plan) -> dict[str, Any]:
    """In a plain grid every run is tested. Where a pilot chose the rate, only the seeds planned for the test are."""
    name = names.tuning_name(run.result.settings) if plan.tunings else ""
    tuning = plan.tunings.get(name, Tuning())
    role = "test"
    if name in plan.tunings:
        role = plan.stages.get(run.name, "pilot")
    elif run.result.in_comparison and run.result.settings["seed"] in pilot.SEEDS:  # The plan is lost.
        role = "pilot"
    return {
        "stage": "yardstick" if tuning.yardstick else role,
        "role": role,
        "chosen_lr": tuning.lr,
        "tuning": name,
        "one_block": tuning.one_block,
    }

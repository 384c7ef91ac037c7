"""Reads a sweep's folder into a study, in which only runs that differ in nothing but seed and rate share labels."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Damaged, UserError
from ..store import names
from ..store.plan import Plan, Stage, Tuning, read_plan
from ..store.runs import Run, load_tables, read_runs
from . import pilot, roles, texts
from .records import RunRecord, Values
from .study import Study
from .variants import GROUPS, Variant, choose_baseline, labels, stored_baseline, with_planned

ALWAYS_NAMED = ["model.init", "model.depth", "optim.warmup_steps"]
OUTCOME = ["status", "val_loss", "initial_loss", "frequency_loss", "seconds", "error"]


@dataclass
class Placed:
    """A run with its place in the plan. `values` are its settings as they are compared."""

    run: Run
    tuning_name: str
    tuning: Tuning
    values: Values


def placed(run: Run, plan: Plan) -> Placed:
    name = names.tuning_name(run.result.settings) if plan.tunings else ""
    tuning = plan.tunings.get(name, Tuning())
    return Placed(run, name, tuning, roles.as_compared(run.result.settings, tuning.choice))


def read(out: Path, baselines: list[str] | None, across: list[str] | None, start: Path) -> Study:
    """Without `baselines` or `across`, the sweep's own apply. `start` is where the runs' data is looked for."""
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

    entries = [placed(run, plan) for run in runs]
    across = (plan.across or []) if across is None else across
    compared = roles.compared_keys(across, [entry.values for entry in entries])
    newest_first = sorted(entries, key=lambda entry: -(entry.run.folder / "result.json").stat().st_mtime)
    variants = [Variant.of(entry.values, compared) for entry in newest_first]
    candidates = [own for own, entry in zip(variants, newest_first, strict=True) if not entry.tuning.yardstick]
    if not baselines and plan.variants:  # An unfinished sweep may have no run of its baseline yet.
        candidates = with_planned(candidates, plan.variants)
        baselines = [stored_baseline(stored, candidates) for stored in plan.baselines]
    labelled = labels([*variants, *candidates])
    wanted: Sequence[str | None] = baselines or [None]
    first, *further = dict.fromkeys(labelled[choose_baseline(name, candidates or variants, plan)] for name in wanted)
    examples = {texts.key(run.result.settings): run.result for run in runs}
    return Study(
        runs=_records(out, entries, labelled, compared, plan),
        baseline=first,
        further_baselines=further,
        source=str(out),
        across=across,
        plan=plan,
        texts={key: plan.texts.get(key) or texts.measure_again(result, start) for key, result in examples.items()},
        unread=unread,
        unfinished=sum(not (out / folder / "result.json").exists() for folder in plan.runs),
        has_lost_pilots=not plan.tunings and any(run.result.in_comparison for run in runs),
    )


def _records(
    out: Path, entries: list[Placed], labelled: dict[Variant, str], compared: list[str], plan: Plan
) -> list[RunRecord]:
    swept = _swept_keys([entry.values for entry in entries])
    named = ALWAYS_NAMED + [key for key in swept if key not in ALWAYS_NAMED and not key.startswith(GROUPS)]
    tuned = list(dict.fromkeys(key for entry in entries for key in entry.tuning.choice))
    file_names, records = _file_names([entry.run for entry in entries]), []
    for entry in entries:
        result, tuning, variant = entry.run.result, entry.tuning, Variant.of(entry.values, compared)
        values = _setting_values(entry.values, [key for key in named if key not in compared], file_names)
        # `model.init` does not reach another architecture. If it was swept, its label has to tell the settings apart.
        is_labelled = (
            "architecture.name" not in entry.values or "model.init" in swept or "architecture.name" in compared
        )
        in_label = {key: value for key, value in values.items() if key != "model.init" or is_labelled}
        search = tuning.search or entry.tuning_name
        record = RunRecord(
            variant=labelled[variant],
            seed=entry.values["seed"],
            status=result.status,
            val_loss=_number(result.val_loss),
            setting=roles.spelt_out(in_label),
            lr=entry.values["optim.lr"],
            initial_loss=_number(result.initial_loss),
            frequency_loss=_number(result.frequency_loss),
            seconds=result.seconds,
            parameters=result.parameters,
            muon_share=result.muon_share,
            max_steps=result.settings["trainer"]["max_steps"],
            error=result.error,
            role=_role(entry, plan),
            chosen_lr=_number(tuning.lr),
            choice=roles.spelt_out(tuning.choice),
            is_passed_over=bool(tuning.choice) and plan.chosen.get(search) != entry.tuning_name,
            is_yardstick=tuning.yardstick,
            search=search,
            one_block=tuning.one_block,
            arguments=result.arguments,
            setting_values=values,
            variant_values={"ordering": variant.ordering, "norm": variant.norm}
            | {key: entry.values.get(key) for key in swept if key.startswith(GROUPS)}
            | _setting_values(entry.values, compared, file_names),
            text_key=texts.key(result.settings),
            text_name=texts.name(result),
            versions=result.versions,
            tables=entry.run.tables,
        )
        flat = names.flattened(result.settings)
        record.settings = flat | {"data.path": result.data_path, "data.val_path": result.val_path}
        record.columns = _columns(record, flat, _setting_values(flat, named, file_names), entry.run.folder, out)
        record.columns |= {key: flat.get(key) for key in tuned if key not in named}
        records.append(record)
    order = ["init", "depth", "warmup_steps", "setting", "variant", "lr", "seed"]
    return sorted(records, key=lambda record: [record.columns[name] for name in order])


def _columns(record: RunRecord, flat: Values, swept: Values, folder: Path, out: Path) -> Values:
    return {
        "ordering": flat["ordering.name"],
        "norm": flat["norm.name"],
        "depth": flat["model.depth"],
        **{name: getattr(record, name) for name in ("lr", "seed", *OUTCOME)},
        "init": flat["model.init"],
        "warmup_steps": flat["optim.warmup_steps"],
        **{key: value for key, value in swept.items() if key not in ALWAYS_NAMED},
        "variant": record.variant,
        "setting": record.setting,
        "run": os.path.relpath(folder, out),
        "stage": "yardstick" if record.is_yardstick else record.role,
        "parameters": record.parameters,
        **{key: flat[f"model.{key}"] for key in names.DERIVED if f"model.{key}" in flat},
    }


def _number(value: float | None) -> float:
    return math.nan if value is None else value


def _swept_keys(runs: list[Values]) -> list[str]:
    groups = (*GROUPS, "architecture.")
    keys = [key for key in roles.varying_keys(runs) if key not in ("seed", "optim.lr") and not key.startswith(groups)]
    if any("architecture.name" in run for run in runs):
        keys.append("architecture.name")
    return keys + [key for group in groups for key in roles.varying_arguments(group, runs)]


def _file_names(runs: list[Run]) -> dict[str, str]:
    """One label for each content, under whatever names it was read."""
    found = {}
    for run in runs:
        data = run.result.settings["data"]
        for sha256, path in (data["sha256"], run.result.data_path), (data.get("val_sha256"), run.result.val_path):
            if sha256:
                found[sha256] = f"{Path(path or 'default').name}@{sha256[:8]}"
    return found


def _setting_values(run: Values, keys: list[str], file_names: dict[str, str]) -> Values:
    values: dict[str, Any] = {key: roles.value_of(key, run) for key in keys}
    if "data.sha256" in values:
        values["text"] = file_names[str(values.pop("data.sha256"))]
    if "data.val_sha256" in values:
        values["held_out"] = file_names.get(str(values.pop("data.val_sha256")), "last tenth")
    if "architecture.name" in values:
        values["architecture"] = values.pop("architecture.name")
    return values


def _role(entry: Placed, plan: Plan) -> Stage:
    """In a plain grid every run is tested. Where a pilot chose the rate, only the seeds planned for the test are."""
    if entry.tuning_name in plan.tunings:
        return plan.stages.get(entry.run.name, "pilot")
    is_pilot = entry.run.result.in_comparison and entry.values["seed"] in pilot.SEEDS  # The plan is lost.
    return "pilot" if is_pilot else "test"

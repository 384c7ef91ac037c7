"""Reads a sweep's folder into a study, in which only runs that differ in nothing but seed and rate share labels."""

import os
import shlex
from pathlib import Path

import pandas as pd

from ..display import some
from ..errors import Damaged, UserError
from ..store import names
from ..store.plan import Plan, Tuning, read_plan
from ..store.runs import Result, load_tables, read_runs
from . import baselines, roles, texts
from .roles import Values
from .study import Caution, Study, table_of
from .variants import Variant, labels

ALWAYS_NAMED = ["model.init", "model.depth", "optim.warmup_steps"]
OUTCOME = {"status", "val_loss", "initial_loss", "frequency_loss", "seconds", "parameters", "muon_share", "error"}
FILES = {"data.sha256": ("text", "data.path"), "data.val_sha256": ("held_out", "data.val_path")}
"""For each hash, its name in a label and the key of its file."""


def read(out: Path, typed: list[str] | None, across: list[str] | None, start: Path) -> Study:
    """Without `typed` baselines or `across`, the sweep's own apply. `start` is where the runs' data is looked for."""
    try:
        plan, damaged = read_plan(out), []
    except Damaged as damage:
        plan, damaged = Plan(), [damage]
    results, unread = read_runs(out, plan)
    if not results:
        reason = str(unread[0]).rstrip(".") if unread else "Give out= the folder of a sweep"
        raise UserError(f"{out} holds no finished training run. {reason}.")
    rows = [row_of(result) | {"run": os.path.relpath(folder, out)} for folder, result in results.items()]
    for row, (folder, result) in zip(rows, results.items(), strict=True):
        row["tables"] = load_tables(folder, result, unread)
    plan.across = plan.across if across is None else across
    runs = labelled(rows, plan)
    label_of = dict(zip(runs.identity, runs.variant, strict=True))
    chosen = [label_of.get(variant, variant.name) for variant in baselines.choose(typed, candidates(runs), plan)]

    examples = dict(zip(runs.setting, results.values(), strict=True))
    measured = {texts.key(result.settings): result for result in examples.values()}
    facts = {key: plan.texts.get(key) or texts.measure_again(result, start) for key, result in measured.items()}
    by_setting = {setting: own for setting, result in examples.items() if (own := facts[texts.key(result.settings)])}
    runs = runs.sort_values(["init", "depth", "warmup_steps", "setting", "variant", "lr", "seed"], ignore_index=True)
    return Study(runs, chosen, str(out), plan, by_setting, _gaps(out, plan, runs, [*damaged, *unread]))


def row_of(result: Result) -> Values:
    paths = {"data.path": result.data_path, "data.val_path": result.val_path}
    facts = result.model_dump(include=OUTCOME | {"stage", "tuning", "arguments", "versions"})
    return facts | {"settings": result.variant | result.setting | paths}


def candidates(runs: pd.DataFrame) -> list[Variant]:
    """The variants that may be a baseline."""
    return list(runs.identity[~runs.is_yardstick]) or list(runs.identity)


def labelled(rows: list[Values], plan: Plan) -> pd.DataFrame:
    """The table of these runs, finished or planned, each with its `settings` and its `tuning` in the plan."""
    tunings = [plan.tunings.get(row["tuning"], Tuning()) for row in rows]
    every = [roles.as_compared(row["settings"], own.choice) for row, own in zip(rows, tunings, strict=True)]
    compared, swept = roles.compared_keys(plan.across or [], every), _swept_keys(every)
    named = list(dict.fromkeys(ALWAYS_NAMED + [key for key in swept if not key.startswith(names.VARIANT)]))
    tuned = list(dict.fromkeys(key for own in tunings for key in own.choice if key not in named))
    label_of, files = labels(Variant.of(values, compared) for values in every), _file_names(rows)
    table = []
    for row, tuning, values in zip(rows, tunings, every, strict=True):
        flat, variant, search = row["settings"], Variant.of(values, compared), tuning.search or row["tuning"]
        setting = _shown(values, [key for key in named if key not in compared], files)
        # `model.init` does not reach another architecture, but its label may have to tell the settings apart.
        hides_init = "architecture.name" in values and "model.init" not in swept and "architecture.name" not in compared
        names_of_both = {"ordering": variant.ordering, "norm": variant.norm}
        options = {key: values.get(key) for key in swept if key.startswith(names.VARIANT)}
        further = {key: flat.get(key) for key in tuned}
        place = {
            "compared": values,
            "identity": variant,
            "variant": label_of[variant],
            "setting": roles.spelt_out(
                {key: own for key, own in setting.items() if key != "model.init" or not hides_init}
            ),
            "setting_values": setting,
            "variant_values": names_of_both | options | _shown(values, compared, files),
            "published": _shown(flat, named[len(ALWAYS_NAMED) :], files),
            "derived": {roles.short(key): flat[key] for key in names.DERIVED if flat.get(key)} | further,
            "search": search,
            "chosen_lr": tuning.lr,
            "choice": roles.spelt_out(tuning.choice),
            "is_passed_over": bool(tuning.choice) and plan.chosen.get(search) != row["tuning"],
            "is_yardstick": tuning.yardstick,
            "one_block": tuning.one_block,
        }
        plain = {roles.short(key): flat[key] for key in (*ALWAYS_NAMED, "optim.lr", "seed")}
        table.append(row | names_of_both | plain | place)
    return table_of(table)


def _swept_keys(runs: list[Values]) -> list[str]:
    groups = (*names.VARIANT, "architecture.")
    keys = [key for key in roles.varying_keys(runs) if key not in ("seed", "optim.lr") and not key.startswith(groups)]
    keys += [key for key in ("architecture.name", "trainer.time_budget") if any(run.get(key) for run in runs)]
    return keys + [key for group in groups for key in roles.varying_arguments(group, runs)]


def _file_names(rows: list[Values]) -> dict[str | None, str]:
    """One label for each content, under whatever names it was read."""
    found: dict[str | None, str] = {None: "last tenth"}
    for settings in (row["settings"] for row in rows):
        for key, (_, path) in FILES.items():
            if sha256 := settings.get(key):
                found[sha256] = f"{Path(settings.get(path) or 'default').name}@{sha256[:8]}"
    return found


def _shown(run: Values, keys: list[str], file_names: dict[str | None, str]) -> Values:
    values = {key: roles.value_of(key, run) for key in keys}
    for key, (name, _) in FILES.items():
        if key in values:
            values[name] = file_names[values.pop(key)]
    if "architecture.name" in values:
        values["architecture"] = values.pop("architecture.name")
    return values


def _gaps(out: Path, plan: Plan, runs: pd.DataFrame, unread: list[UserError]) -> list[Caution]:
    again, gaps = "; ".join(plan.commands) or f"addnorm experiment=NAME KEYS {shlex.quote(f'out={out}')}", []
    missing = sum(not (out / folder / "result.json").exists() for folder in plan.runs)
    if missing or any(tuning.lr is None for tuning in plan.tunings.values()):
        matter = f"{missing} of {len(plan.runs)} planned runs have no result" if missing else "a pilot has not ended"
        gaps.append(Caution(f"This sweep is unfinished: {matter}.", f"To continue: {again}"))
    if unread:
        matter = f"Left out: {some([str(problem).rstrip('.') for problem in unread], '; ', shown=10)}."
        gaps.append(Caution(matter, f"To train a run again, delete its result.json and type: {again}"))
    if failed := (runs.status == "failed").sum():
        matter = f"{failed} of {len(runs)} runs failed with an error and have no loss. runs.csv gives each error."
        gaps.append(Caution(matter, f"To try them again: {again}"))
    return gaps

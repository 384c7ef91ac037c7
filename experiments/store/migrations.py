"""All that the lab needs only to read what earlier releases stored."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

# Every key added since the first release, with the value that means "as before". That value is left out of a run's
# name, and filled in where a stored run lacks the key.
AS_BEFORE: dict[str, Any] = {
    "architecture": None,
    "compare": None,
    "logger": None,
    "benchmark.tables": ["norms"],
    "benchmark.processes": 1,
    "data.val_path": None,
    "data.dtype": "uint16",
    "model.positions": "learned",
    "model.rotary_base": 10000.0,
    "model.parameters": None,
    "optim.design_lr_scale": 1.0,
    "optim.name": "adamw",
    "optim.schedule": "cosine",
    "optim.hold_fraction": 0.0,
    "trainer.compile": False,
    "trainer.keep_checkpoints": False,
    "trainer.time_budget": None,
    "trainer.timed_steps": None,
    "report.across": None,
    "report.columns": None,
    "report.encoding": None,
    "report.margin": None,
    "report.runs": None,
}
# The same for the options of our own orderings and norms, by group and name.
OPTIONS_AS_BEFORE: dict[tuple[str, str], dict[str, Any]] = {
    ("norm", "dyt"): {"alpha": 0.5},
    ("ordering", "hc"): {"streams": 4},
    ("ordering", "mhc"): {"streams": 4},
    ("ordering", "ihc"): {"streams": 4},
    ("ordering", "attnres"): {"group": 1},
    ("ordering", "gated"): {"streams": 4, "rank": None},
}
LATER_TABLES = ("compiling", "first_call")
"""The default benchmark has gained these beside `norms`. It keeps its name, so that it may use its folder again."""
MUON_RULE = "muon_rule"
"""In `optim`, for a run of an architecture under Muon. Runs without it gave Muon no experts, and split no weight."""
LATER_COLUMNS = ["median_variance", "peak_over_median", "loss_rise"]
"""Those of diagnostics.csv that format 1 lacks."""
RUNS_HEADER = b"ordering,norm,depth,lr,seed,status,val_loss,"
"""Before format 4 a folder did not list our files. It holds a report if its runs.csv starts like this."""
FIRST_PILOT_SEEDS = range(1_000_000, 1_000_100)
FIRST_CONFIG = r"task: \w+\nordering:\n"
"""How format 1 began a run's config.yaml, which had no header."""


def added_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that have been added to settings like these, each with its value as before."""
    added = dict(AS_BEFORE)
    for (group, name), options in OPTIONS_AS_BEFORE.items():
        choice = settings.get(group)
        if isinstance(choice, dict) and choice.get("name") == name and "_target_" not in choice:
            added |= {f"{group}.{option}": value for option, value in options.items()}
    return added


def as_in_format_4(values: dict[str, Any]) -> dict[str, Any]:
    """The name of a search is a hash of all its keys, and has to stay as it was."""
    return {key: value for key, value in values.items() if value is not None or key != "trainer.time_budget"}


def upgraded_plan(values: dict[str, Any]) -> dict[str, Any]:
    if values["format"] == 1:
        values["variants"] = [str(variant).rsplit("/", 1) for variant in values.get("variants", [])]
    if "baselines" not in values:  # The variants were sorted, and the baseline was chosen anew for each report.
        variants, baseline = values.get("variants", []), values.get("baseline")
        if variants and not baseline and not any(ordering == "pre" and norm for ordering, norm in variants):
            baseline = "pre" if ["pre", ""] in variants else "/".join(variants[0]).rstrip("/")
        values["baselines"] = [baseline] if baseline else []
        values["variants"] = sorted(variants, key=lambda names: names[1] != "layer")
    if values["format"] < 5:  # The plan had the stages, which a run now records itself.
        values["older_stages"] = {"tunings": list(values.get("tunings", {})), "runs": values.get("stages", {})}
    return values


def older_stage(result: dict[str, Any], name: str, older: dict[str, Any]) -> str:
    """That of a run from before format 5. Where a pilot chose the rate, only the seeds planned for it were tested."""
    if result["tuning"] in older.get("tunings", ()):
        return older["runs"].get(name, "pilot")
    return "pilot" if result.get("in_comparison") and result["setting"]["seed"] in FIRST_PILOT_SEEDS else "test"


def holds_an_older_run(out: Path, target: str, key: str, value: Any) -> bool:
    """Before format 5, a `model` key could name a run without reaching its architecture. Resuming needs that key."""
    for path in out / "config.yaml", *out.glob("*/config.yaml"):
        with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
            stored = yaml.safe_load(path.read_bytes())
            is_older = "timed_steps" not in stored["trainer"]  # Format 5 writes that key for every run.
            if is_older and stored["architecture"]["_target_"] == target and stored["model"][key] == value:
                return True
    return False

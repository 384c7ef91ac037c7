"""Reads training runs back. A damaged file is named, and costs only its own run."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from ..errors import Damaged, UserError
from . import files, names
from .migrations import LATER_COLUMNS, older_stage
from .plan import Plan

METRICS = ["step", "train_loss", "val_loss", "lr", "output_change"]
DIAGNOSTICS = ["step", "block", "variance", "angular_distance", "grad_norm", *LATER_COLUMNS]
TABLES = {"metrics.csv": METRICS, "diagnostics.csv": DIAGNOSTICS}
Status = Literal["learned", "collapsed", "diverged", "failed"]
Stage = Literal["pilot", "test"]
NEEDED = "ordering.name norm.name seed optim.lr optim.warmup_steps model.init model.depth data.context data.sha256"


class Result(BaseModel):
    """A training run's `result.json`. A failed run has no losses."""

    status: Status
    val_loss: float | None
    initial_loss: float | None = None
    frequency_loss: float | None = None
    steps: int | None = None
    parameters: int | None = None
    muon_share: float | None = None
    repeated_share: float | None = None
    error: str | None = None
    seconds: float | None = None
    data_path: str | None
    val_path: str | None = None
    settings: dict[str, Any]
    arguments: list[str]
    versions: dict[str, str]
    variant: dict[str, Any]
    setting: dict[str, Any]
    """These two divide the settings, by their dotted keys."""
    stage: Stage
    tuning: str
    """Its key in the plan's `tunings`."""

    def data_options(self) -> dict[str, Any]:
        """The `data` section as it was configured."""
        options = {key: value for key, value in self.settings["data"].items() if not key.endswith("sha256")}
        return options | {"path": self.data_path, "val_path": self.val_path}


def read_result(folder: Path, plan: Plan | None = None) -> Result | None:
    """None if no training run has ended here."""
    path = folder / "result.json"
    if not path.exists():
        return None
    values = files.read_json(path)
    if "status" not in values and "settings" not in values:  # Another experiment's.
        return None
    settings = values.get("settings")
    if missing := set(NEEDED.split()) - set(names.flattened(settings) if isinstance(settings, dict) else ()):
        raise Damaged(path, f"settings: {min(missing)} is missing")
    values["settings"] = settings = names.relevant(names.filled(values["settings"]))
    if values["format"] < files.FORMAT:  # It may lack its place, or the keys that have been added since.
        values |= names.place_of(settings)
        values.setdefault("stage", older_stage(values, names.run_name(settings), plan.older_stages if plan else {}))
    return files.as_record(Result, values, path)


def finished_result(folder: Path) -> Result | None:
    """The result of a run that need not run again."""
    try:
        result = read_result(folder)
    except Damaged:
        return None
    return result if result and result.status != "failed" else None


def read_runs(out: Path, plan: Plan) -> tuple[dict[Path, Result], list[UserError]]:
    """The runs in `out`, in its folders and in the planned ones, newest first, and the results that cannot be read."""
    folders = sorted({out, *(path.parent for path in out.glob("*/result.json")), *(out / name for name in plan.runs)})
    runs: dict[str, tuple[Path, Result]] = {}  # By name, so that a run that is here twice is one seed.
    problems = []
    for folder in folders:
        try:
            result = read_result(folder, plan)
        except UserError as problem:
            problems.append(problem)
            continue
        if result:
            name = names.run_name(result.settings)
            if name not in runs or runs[name][1].status == "failed" or folder.name == name:
                runs[name] = folder, result
    return dict(sorted(runs.values(), key=lambda run: -(run[0] / "result.json").stat().st_mtime)), problems


def load_tables(folder: Path, result: Result, problems: list[UserError]) -> dict[str, np.ndarray]:
    """Those of `TABLES` that can be read. What is wrong with the others is added to `problems`."""
    tables = {}
    for name, columns in TABLES.items():
        path = folder / name
        if result.status == "failed" or (name == "diagnostics.csv" and not path.exists()):
            continue
        try:
            table = files.read_numbers(path, columns, LATER_COLUMNS)
            if not len(table) or (name == "metrics.csv" and table[-1, 0] != result.steps):
                raise Damaged(path, "cut short")
            tables[name] = table
        except Damaged as problem:
            problems.append(problem)
    return tables

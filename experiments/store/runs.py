"""Reads training runs back. A damaged file is named, and costs only its own run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, field_validator

from ..errors import Damaged, UserError
from . import files, names
from .migrations import LATER_COLUMNS

METRICS = ["step", "train_loss", "val_loss", "lr", "output_change"]
DIAGNOSTICS = ["step", "block", "variance", "angular_distance", "grad_norm", *LATER_COLUMNS]
TABLES = {"metrics.csv": METRICS, "diagnostics.csv": DIAGNOSTICS}
_LABELS = "ordering.name norm.name seed optim.lr optim.warmup_steps model.init model.depth data.context data.sha256"
Status = Literal["learned", "collapsed", "diverged", "failed"]


class Result(BaseModel):
    """A training run's `result.json`. A failed run has no losses."""

    status: Status
    val_loss: float | None
    initial_loss: float | None = None
    frequency_loss: float | None = None
    steps: int | None = None
    in_comparison: bool = False
    parameters: int | None = None
    muon_share: float | None = None
    repeated_share: float | None = None
    error: str | None = None
    seconds: float
    data_path: str | None
    val_path: str | None = None
    settings: dict[str, Any]
    arguments: list[str]
    versions: dict[str, str]

    @field_validator("settings")
    @classmethod
    def _complete(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if missing := set(_LABELS.split()) - set(names.flattened(settings)):
            raise ValueError(f"{min(missing)} is missing")
        return names.relevant(names.filled(settings))

    def data_options(self) -> dict[str, Any]:
        """The `data` section as it was configured."""
        options = {key: value for key, value in self.settings["data"].items() if not key.endswith("sha256")}
        return options | {"path": self.data_path, "val_path": self.val_path}


@dataclass
class Run:
    name: str
    folder: Path
    result: Result
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    """Those of `TABLES` that could be read."""


def read_result(folder: Path) -> Result | None:
    """None if no training run has ended here."""
    path = folder / "result.json"
    if not path.exists():
        return None
    values = files.read_json(path)
    if "status" not in values and "settings" not in values:  # Another experiment's.
        return None
    return files.as_record(Result, values, path)


def finished_result(folder: Path) -> Result | None:
    """The result of a run that need not run again."""
    try:
        result = read_result(folder)
    except Damaged:
        return None
    return result if result and result.status != "failed" else None


def read_runs(out: Path, planned: list[str]) -> tuple[list[Run], list[UserError]]:
    """The runs in `out`, in its folders and in the planned ones, and the results that could not be read."""
    folders = sorted({out, *(path.parent for path in out.glob("*/result.json")), *(out / name for name in planned)})
    runs: dict[str, Run] = {}  # By name, so that a run that is here twice, copied or once trained alone, is one seed.
    problems = []
    for folder in folders:
        try:
            result = read_result(folder)
        except UserError as problem:
            problems.append(problem)
            continue
        if result:
            name = names.run_name(result.settings)
            if name not in runs or runs[name].result.status == "failed" or folder.name == name:
                runs[name] = Run(name, folder, result)
    return list(runs.values()), problems


def load_tables(run: Run) -> list[Damaged]:
    """Fills `run.tables`, and returns what was wrong with the others."""
    if run.result.status == "failed":
        return []
    problems = []
    for name, columns in TABLES.items():
        path = run.folder / name
        if name == "diagnostics.csv" and not path.exists():
            continue
        try:
            table = files.read_numbers(path, columns, LATER_COLUMNS)
            if not len(table) or (name == "metrics.csv" and table[-1, 0] != run.result.steps):
                raise Damaged(path, "cut short")
            run.tables[name] = table
        except Damaged as problem:
            problems.append(problem)
    return problems

"""Writes results so that a kill leaves the old file or the new one, and never replaces another run's."""

import json
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from omegaconf import OmegaConf

from ..command.settings import Settings
from ..errors import UserError

FORMAT = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(_without_nan({"format": FORMAT, **values}), indent=1) + "\n")


def read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        if values["format"] > FORMAT:
            raise UserError(f"{path} has format {values['format']}, from a newer addnorm. Upgrade to read it.")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not addnorm's ({error}). Move it away to run it again.") from None
    return values


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.map(lambda cell: f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell)
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def write_result(folder: Path, values: dict[str, Any]) -> None:
    versions = {name: version(name) for name in ("addnorm", "lightning", "numba", "hydra-core")}
    # The metadata of PyPI's torch leaves out the build, such as +cu130.
    versions |= {"torch": str(torch.__version__), "python": platform.python_version()}
    write_json(folder / "result.json", values | {"versions": versions})


def check_owner(folder: Path, owner: str) -> None:
    """Refuse a folder in which we would overwrite what another run, or the user, put there."""
    marker = folder / ".run"
    if marker.exists():
        if marker.read_text(encoding="utf-8") != owner:
            raise UserError(f"{folder} holds a run with other settings, text or code. Choose another out=.")
    elif taken := [name for name in ("config.yaml", "metrics.csv", "result.json") if (folder / name).exists()]:
        raise UserError(f"{folder} already holds a {taken[0]} that addnorm did not write. Choose another out=.")


def claim(folder: Path, owner: str, settings: Settings) -> None:
    check_owner(folder, owner)
    write_text(folder / ".run", owner)
    write_text(folder / "config.yaml", OmegaConf.to_yaml(settings.model_dump(mode="json")))


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

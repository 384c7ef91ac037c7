"""Writes files so that a kill leaves the old one or the new one, and reads them back or says that they are damaged."""

import csv
import json
import math
import os
import pickle
import platform
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, ValidationError

from ..errors import Damaged, UserError

FORMAT = 5
Record = TypeVar("Record", bound=BaseModel)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # A failed write, as on a full disk, names no file by itself.
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(_without_nan({"format": FORMAT, **values}), indent=1) + "\n")


def as_csv(table: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.map(lambda cell: f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell)
    return table.to_csv(index=False, lineterminator="\n").encode()


def write_result(folder: Path, values: dict[str, Any]) -> None:
    versions = {name: version(name) for name in ("addnorm", "lightning", "numba", "hydra-core")}
    # The metadata of PyPI's torch leaves out the build, such as +cu130.
    versions |= {"torch": str(torch.__version__), "python": platform.python_version()}
    write_json(folder / "result.json", values | {"versions": versions})


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
        newer = values["format"] > FORMAT
    except (ValueError, KeyError, TypeError, OSError):
        raise Damaged(path, "not JSON as addnorm writes it") from None
    if newer:
        raise UserError(f"{path} has format {values['format']}, from a newer addnorm. Upgrade to read it.")
    return values


def as_record(kind: type[Record], values: dict[str, Any], path: Path) -> Record:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise Damaged(path, f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


def read_numbers(path: Path, columns: list[str], optional: list[str]) -> np.ndarray:
    """These columns of a CSV file, with NaN for an absent optional one. pandas would take ten times as long."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *rows = filter(None, csv.reader(file))
        places = [header.index(column) if column in header or column not in optional else None for column in columns]
        numbers = [[math.nan if place is None else float(row[place] or "nan") for place in places] for row in rows]
        return np.array(numbers).reshape(-1, len(columns))
    except (ValueError, IndexError, OSError, csv.Error):
        raise Damaged(path, "not the comma-separated numbers that were written") from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None  # torch.load does not check the checksums that torch.save writes.
        if is_intact:
            return torch.load(path, "cpu", weights_only=True)
    except PermissionError:
        raise
    except pickle.UnpicklingError:  # Its checksums hold, so it is what was saved.
        classes = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path)) or "an object"
        raise UserError(
            f"{path} is intact, but holds {classes}, which PyTorch does not load with weights_only=True. If you trust "
            "it, pass that to torch.serialization.add_safe_globals. To start the run again, delete the file."
        ) from None
    except Exception:  # What a cut or garbled archive raises depends on where it was hit.
        raise Damaged(path, "not a whole checkpoint") from None
    raise Damaged(path, "a checksum fails")


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

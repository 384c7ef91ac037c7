"""Decides which files are ours to replace. Every experiment asks before it does any work.

A run's records are ours if its folder is. Tables and figures that are written anew each time are ours only while they
have the checksum that their folder lists.
"""

import hashlib
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock
from pydantic import BaseModel

from ..errors import Damaged, UserError
from . import files, migrations, names
from .runs import read_result

RUN_FILES = [".run", ".lock", "config.yaml", "result.json"]
TASK_FILES = {
    "train": ["metrics.csv", "diagnostics.csv", "last.ckpt"],
    "toy": ["toy.png"],
    "papers": ["papers.csv"],
    "benchmark": ["benchmark.csv", "benchmark.png"],
}
DETAILED = 4  # A figure takes about a second and 100 kB, so only the first settings get their own.
FIGURES = [
    "differences",
    "loss_vs_lr",
    "loss_vs_cost",
    "loss_vs_*.*",
    f"curves_[1-{DETAILED}]",
    f"blocks_[1-{DETAILED}]",
]
REPORT_FILES = [
    *("runs.csv", "summary.csv", "comparisons.csv", "yardsticks.csv", "table.tex", "table.md", "report.html"),
    *("differences.png", "loss_vs_lr.png"),
    *(f"{figure}.{kind}" for figure in FIGURES for kind in ("svg", "pdf")),
]
CHECKSUMS = "checksums.json"
_JSON_START, _HEADER = b'{\n "format": ', "# addnorm run "


class _List(BaseModel):
    sha256: dict[str, list[str]]


def check_run_folder(folder: Path, name: str, config: dict[str, Any]) -> None:
    """Refuse a folder in which this run would overwrite what another run, or the user, put there."""
    if config["task"] not in TASK_FILES:
        return
    owner = _owner(folder, name, config)
    if owner == name:
        if config["task"] != "train":  # The others run again.
            _check_unchanged(folder, TASK_FILES[config["task"]], has_our_files=True)
        return
    if owner:
        raise UserError(f"{folder} holds a run with other settings, text or code. Choose another out=.")
    check_damaged_json(folder / CHECKSUMS)
    for file in *RUN_FILES, *TASK_FILES[config["task"]]:
        if _holds_something(folder / file):
            raise _not_ours(folder / file)


def claim_run_folder(folder: Path, name: str, config: dict[str, Any]) -> None:
    """After `check_run_folder`."""
    for file in *RUN_FILES, *TASK_FILES[config["task"]]:
        for leftover in folder.glob(f".{file}.*.partial"):
            leftover.unlink()
    files.write_text(folder / ".run", name)
    files.write_text(folder / "config.yaml", f"{_HEADER}{name}\n{yaml.safe_dump(config, sort_keys=False)}")


def check_report_files(out: Path) -> None:
    _check_unchanged(out, REPORT_FILES, has_our_files=migrations.RUNS_HEADER in _start(out / "runs.csv"))


def check_damaged_json(path: Path) -> None:
    """A file that cannot be read may be written anew, if it was ours."""
    if _holds_something(path) and not _JSON_START.startswith(_start(path)[: len(_JSON_START)]):
        raise _not_ours(path)


def write_listed(folder: Path, contents: dict[str, bytes], patterns: Iterable[str] = ()) -> None:
    """Write these files, and list their checksums.

    Of the earlier files of these names or patterns, the unlisted ones move aside, and ours are replaced or removed.
    """
    with FileLock(folder / ".addnorm.lock"):
        listed, found = _listed(folder), _checksums(folder, patterns or contents)
        if unknown := [name for name, checksum in found.items() if checksum not in listed.get(name, [])]:
            aside = Path(tempfile.mkdtemp(prefix="earlier-", dir=folder))
            aside.chmod(folder.stat().st_mode)
            for name in unknown:
                (folder / name).rename(aside / name)
                del found[name]
            print(f"You may have edited the files that were here before, so they are now in {aside}.")
        for name in found.keys() - contents.keys():
            (folder / name).unlink()
            del listed[name]
        for name, content in contents.items():  # The list comes first and holds both versions, in case of a kill.
            listed[name] = [_checksum(content), *([found[name]] if name in found else [])]
        files.write_json(folder / CHECKSUMS, {"sha256": listed})
        for name, content in contents.items():
            files.write_bytes(folder / name, content)


def _check_unchanged(folder: Path, patterns: list[str], has_our_files: bool) -> None:
    listed, found = _listed(folder), _checksums(folder, patterns)
    if has_our_files and not listed.keys() & found.keys():  # The list is lost, or an earlier release kept none.
        return
    for name, checksum in found.items():
        if name not in listed:
            raise _not_ours(folder / name)
        if checksum not in listed[name]:
            raise UserError(f"{folder / name} has changed since addnorm wrote it. Move it, or choose another out=.")


def _listed(folder: Path) -> dict[str, list[str]]:
    path = folder / CHECKSUMS
    try:
        return files.as_record(_List, files.read_json(path), path).sha256
    except Damaged:
        check_damaged_json(path)
        return {}


def _checksums(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if _holds_something(path)]
    return {path.name: _checksum(path.read_bytes()) if path.is_file() else "" for path in paths}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # git may change the line ends.


def _owner(folder: Path, name: str, config: dict[str, Any]) -> str | None:
    """Each of three files can tell, because copies lose dotfiles and any one may be damaged."""
    marker = _start(folder / ".run").decode(errors="replace").strip()
    if names.NAME.fullmatch(marker):
        return marker
    stored_config = _start(folder / "config.yaml").decode(errors="replace")
    if header := re.match(f"{_HEADER}({names.NAME.pattern})", stored_config):
        return header[1]
    try:
        if result := read_result(folder):
            return names.run_name(result.settings)
    except Damaged:
        pass
    if folder.name == name:
        return name
    if not re.match(migrations.FIRST_CONFIG, stored_config):
        return None
    try:
        same = names.relevant(names.filled(yaml.safe_load(stored_config))) == names.relevant(config)
    except (yaml.YAMLError, AttributeError, TypeError):
        return None
    return name if same else None


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(4096).replace(b"\r\n", b"\n")


def _holds_something(path: Path) -> bool:
    """A crash can leave a file empty or zeroed, and replacing that loses nothing."""
    if not path.is_file():
        return path.exists() or path.is_symlink()
    with path.open("rb") as file:
        return any(piece.strip(b"\0") for piece in iter(lambda: file.read(1 << 16), b""))


def _not_ours(path: Path) -> UserError:
    return UserError(
        f"{path.parent} already holds a {path.name} that addnorm did not write. Move it, or choose another out=."
    )

"""Decides which files are ours to replace. Every experiment asks before it does any work.

A run's files are ours if its folder is. A report's are known by how they begin, so no list has to survive a copy.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from ..errors import Damaged, UserError
from . import files, names
from .runs import read_result

RUN_FILES = [".run", ".lock", "config.yaml", "result.json"]
TASK_FILES = {
    "train": ["metrics.csv", "diagnostics.csv", "last.ckpt"],
    "toy": ["toy.png"],
    "papers": ["papers.csv"],
    "benchmark": ["benchmark.csv", "benchmark.png"],
}
CREATOR = "addnorm report"
"""In the metadata of the report's figures."""
DETAILED = 4  # A figure takes about a second and 100 kB, so only the first settings get their own.
_FIGURES = [
    *("differences.png", "differences.svg", "loss_vs_lr.png", "loss_vs_lr.svg", "loss_vs_cost.svg"),
    *("loss_vs_*.*.svg", f"curves_[1-{DETAILED}].svg", f"blocks_[1-{DETAILED}].svg"),
]
REPORT_FILES = {
    "runs.csv": b"ordering,norm,depth,lr,seed,status,val_loss,",
    "summary.csv": b"setting,variant,lr,learned,runs,loss,spread,",
    "report.html": b"<title>Where should the norm go?</title>",
    "yardsticks.csv": b"setting,name,loss\n",
    **dict.fromkeys(_FIGURES, CREATOR.encode()),
}
# That release did not mark its figure, but drew it at an unusual 110 dots an inch. PNG counts them by the metre.
_FIRST_RELEASES_DPI = b"pHYs" + round(110 / 0.0254).to_bytes(4)
PLAN_START = b'{\n "format": '
_HEADER = "# addnorm run "


def check_run_folder(folder: Path, name: str, config: dict[str, Any]) -> None:
    """Refuse a folder in which this run would overwrite what another run, or the user, put there."""
    owner = _owner(folder, name, config)
    if owner == name:
        return
    if owner:
        raise UserError(f"{folder} holds a run with other settings, text or code. Choose another out=.")
    for file in *RUN_FILES, *TASK_FILES[config["task"]]:
        if _holds_something(folder / file):
            raise _not_ours(folder / file)


def claim_run_folder(folder: Path, name: str, config: dict[str, Any]) -> None:
    check_run_folder(folder, name, config)
    for file in *RUN_FILES, *TASK_FILES[config["task"]]:
        for leftover in folder.glob(f".{file}.*.partial"):
            leftover.unlink()
    files.write_text(folder / ".run", name)
    files.write_text(folder / "config.yaml", f"{_HEADER}{name}\n{yaml.safe_dump(config, sort_keys=False)}")


def check_report_files(out: Path) -> None:
    marks = dict(REPORT_FILES)
    if marks["runs.csv"] in _start(out / "runs.csv") and _FIRST_RELEASES_DPI in _start(out / "loss_vs_lr.png"):
        del marks["loss_vs_lr.png"]
    for pattern, mark in marks.items():
        for path in out.glob(pattern):
            if _holds_something(path) and mark not in _start(path):
                raise _not_ours(path)


def check_damaged_plan(out: Path) -> None:
    """A `sweep.json` that cannot be read may be written anew, if it was ours."""
    path = out / "sweep.json"
    if _holds_something(path) and not PLAN_START.startswith(_start(path)[: len(PLAN_START)]):
        raise _not_ours(path)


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
    if not re.match(r"task: \w+\nordering:\n", stored_config):  # How the first release began it, without a header.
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

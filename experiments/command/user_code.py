"""Loads a user's own ordering, norm or architecture, and fingerprints its source so that an edit makes new runs."""

import ast
import functools
import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra

import blocks

from ..errors import Terminated, UserError
from ..settings import Choice


def build(choice: Choice, **options: Any) -> Any:
    """The user's object, or one of ours."""
    if choice.is_ours:
        return choice.as_ours()
    return hydra.utils.instantiate(choice.arguments, _convert_="all", **options)


def load(target: Any) -> Any:
    try:
        return hydra.utils.get_object(str(target))
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or error
        raise UserError(f"cannot load {target}: {reason}. Its file belongs in the --config-dir folder.") from None


def describe(error: Exception) -> str:
    """An error in one line, with the last place in the user's own code that it passed."""
    if isinstance(error, UserError):
        return str(error)
    return f"{type(error).__name__}: {error}{_place(error)}"


def _place(error: BaseException) -> str:
    installed = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), str(Path(blocks.__file__).parent), "<")
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(installed)]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


@contextmanager
def exit_as_error() -> Iterator[None]:
    """A `sys.exit` in the user's code would end the whole command, perhaps in silence and with status 0."""
    try:
        yield
    except SystemExit as stop:
        is_requeued = "submitit" in Path(traceback.extract_tb(stop.__traceback__)[-1].filename).parts
        if is_requeued or isinstance(stop, Terminated):
            raise
        raise UserError(f"a call of sys.exit({stop.code!r}) in your code{_place(stop)}.") from stop


def fingerprint(choice: Choice) -> str | None:
    """A hash of the files that the choice's targets name, and of the user's files that those import."""
    if choice.is_ours:
        return None
    return hashlib.sha256(b"".join(map(_source, _targets(choice.arguments)))).hexdigest()[:12]


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            looks_up = str(node["_target_"]).startswith("hydra.utils.get_")
            yield str(node.get("path") if looks_up else node["_target_"])
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _targets(child)


@functools.cache  # As Python caches the module: an edit made while this process runs changes neither.
def _source(target: str) -> bytes:
    load(target)
    parts, files = target.split("."), set[Path]()
    top = sys.modules[parts[0]]
    places = getattr(top, "__path__", None) or filter(None, [getattr(top, "__file__", None)])
    for root in (Path(place).parent for place in places):
        # Installed libraries are not the user's code, and some are very large.
        if parts[0] not in {"blocks", *sys.stdlib_module_names} and root.name not in ("site-packages", "dist-packages"):
            _add_module(root, parts, root, files)
    return b"".join(path.read_bytes() for path in sorted(files))


def _add_module(start: Path, parts: list[str], root: Path, found: set[Path]) -> None:
    """Add each file that importing `parts` from the folder `start` runs, and what those import in turn."""
    for module in (start.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)):
        for file in module.with_name(f"{module.name}.py"), module / "__init__.py":
            if file in found or not file.is_file():
                continue
            found.add(file)
            for level, imported in _imports(file):
                if level:
                    _add_module(file.parents[level - 1], imported, root, found)
                elif imported[0] != "blocks":
                    _add_module(root, imported, root, found)


def _imports(file: Path) -> Iterator[tuple[int, list[str]]]:
    """For each import in the file, its number of leading dots and the parts of its name."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, [*package, alias.name]) for alias in node.names)

"""Loads a user's own ordering or norm, and fingerprints its source so that an edit makes new runs."""

import ast
import functools
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra

from .settings import Choice, UserError


def build(choice: Choice) -> Any:
    """What `SublayerWrapper` takes for this choice."""
    arguments = choice.model_extra or {}
    return hydra.utils.instantiate(arguments, _convert_="all") if arguments else choice.name


def fingerprint(choice: Choice) -> str | None:
    """A hash of the files that the choice's targets name, and of the user's files that those import."""
    if not (arguments := choice.model_extra):
        return None
    if "_target_" not in arguments:
        raise UserError(f"{choice.name} has {', '.join(arguments)} but no _target_ to pass them to.")
    return hashlib.sha256(b"".join(map(_source, _targets(arguments)))).hexdigest()[:12]


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and "_target_" in node:
        looks_up = str(node["_target_"]).startswith("hydra.utils.get_")
        yield str(node.get("path") if looks_up else node["_target_"])
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _targets(child)


@functools.cache  # As Python caches the module: an edit made while this process runs changes neither.
def _source(target: str) -> bytes:
    try:
        hydra.utils.get_object(target)
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or error
        raise UserError(f"cannot load {target}: {reason}. Its file belongs in the --config-dir folder.") from None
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
            for node in ast.walk(ast.parse(file.read_bytes())):
                for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                    level, package = getattr(node, "level", 0), getattr(node, "module", None)
                    names = f"{package}.{alias.name}" if package else alias.name
                    if level or names.partition(".")[0] != "blocks":
                        _add_module(file.parents[level - 1] if level else root, names.split("."), root, found)

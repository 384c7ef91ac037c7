"""Loads a user's own ordering or norm, and fingerprints its source so that an edit makes new runs."""

import ast
import functools
import hashlib
import inspect
import site
from pathlib import Path
from typing import Any

import hydra

from .settings import Choice, UserError


def build(choice: Choice) -> Any:
    """What `SublayerWrapper` takes for this choice."""
    arguments = choice.model_extra or {}
    return hydra.utils.instantiate(arguments, _convert_="all") if arguments else choice.name


def fingerprint(choice: Choice) -> str | None:
    """A hash of the file that holds the choice's `_target_` and of the user's files that it imports."""
    if not (arguments := choice.model_extra):
        return None
    if "_target_" not in arguments:
        raise UserError(f"{choice.name} has {', '.join(arguments)} but no _target_ to pass them to.")
    return _fingerprint_target(arguments["_target_"])


@functools.cache  # As Python caches the module: an edit made while this process runs changes neither.
def _fingerprint_target(target: str) -> str:
    try:
        module = inspect.getmodule(hydra.utils.get_object(target))
    except (ImportError, ValueError) as error:
        reason = error.__cause__ or error
        raise UserError(
            f"cannot load {target}: {reason}. Its Python file belongs in the --config-dir folder."
        ) from None
    if module is None or not module.__file__ or module.__name__.partition(".")[0] == "blocks":
        return target
    file = Path(module.__file__)
    root = file.parents[module.__name__.count(".") + (file.stem == "__init__")]
    files = {file}
    if str(root) not in site.getsitepackages():
        _add_imports(root.joinpath(*target.split(".")[:-1]).with_suffix(".py"), root, files)  # It may re-export.
        _add_imports(file, root, files)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def _add_imports(file: Path, root: Path, found: set[Path]) -> None:
    if not file.is_file():
        return
    found.add(file)
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules = [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = (file.parents[node.level - 1] if node.level else root).joinpath(*(node.module or "").split("."))
            modules = [package, *(package / alias.name for alias in node.names)]
        else:
            continue
        for module in modules:
            for candidate in {module.with_suffix(".py"), module / "__init__.py"} - found:
                _add_imports(candidate, root, found)

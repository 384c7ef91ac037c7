"""Refuses a `model` key that would be recorded for a user's architecture, although it never reaches it."""

import functools
import re
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..settings import USER_GROUPS
from ..store.migrations import holds_an_older_run
from .invocation import invocation

ALWAYS_PASSED = ("dim", "depth", "parameters")


def check_reach(config: DictConfig, loader: ConfigLoader) -> None:
    """The user has set a key if they name it, or if it differs from what our experiments give our own model."""
    if "model" not in config or "_target_" not in (architecture := config.get("architecture") or {}):
        return
    sections: Any = OmegaConf.to_container(config)
    hydra = HydraConfig.get()
    passing = str([sections[group] for group in USER_GROUPS])
    ours, theirs = _model_in_files(loader, hydra.job.config_name, hydra.runtime.choices.get("experiment"))
    named = {*theirs, *_typed_model_keys()}
    for key, value in sections["model"].items():
        is_set = key in named or value != ours.get(key, value)
        is_passed = key in ALWAYS_PASSED or re.search(rf"\$\{{\.*model\}}|\bmodel\.{key}\b", passing)
        if not is_set or is_passed:
            continue
        if not holds_an_older_run(Path(to_absolute_path(config.out)), architecture["_target_"], key, value):
            name = architecture.get("name") or hydra.runtime.choices.get("architecture") or "own"
            raise UserError(
                f"model.{key} does not reach architecture={name}. Take out what sets it, or pass it on under the "
                f"name that the architecture has for it: '+architecture.NAME=${{model.{key}}}'"
            )


def _typed_model_keys() -> list[str]:
    typed = "\n".join(invocation.arguments)
    as_dictionary = " ".join(re.findall(r"(?m)^\+*model=(.*)", typed))
    return re.findall(r"(?m)^\+*model\.(\w+)=", typed) + re.findall(r"(\w+)\s*:", as_dictionary)


@functools.cache
def _model_in_files(loader: ConfigLoader, main: str, experiment: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `model` section of the experiment's files that come with addnorm, and that of the user's."""
    ours: dict[str, Any] = {}
    theirs: dict[str, Any] = {}
    overrides = [f"experiment={experiment}"] if experiment else []
    for entry in loader.compute_defaults_list(main, overrides, RunMode.RUN).defaults:
        path = entry.config_path or ""
        if path.startswith(("training", "experiment/")):
            source = next(own for own in loader.get_sources() if own.is_config(path))
            sections: Any = OmegaConf.to_container(source.load_config(path).config)
            (ours if source.path == "blocks.configs" else theirs).update(sections.get("model") or {})
    return ours, theirs

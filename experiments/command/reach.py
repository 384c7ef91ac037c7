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
from ..store.migrations import holds_a_run_with

ALWAYS_PASSED = ("dim", "depth", "parameters")


def check_reach(config: DictConfig, loader: ConfigLoader) -> None:
    """Wherever a key was set, it then differs from what our experiments give it for our own model."""
    if "model" not in config or "_target_" not in (architecture := config.get("architecture") or {}):
        return
    sections: Any = OmegaConf.to_container(config)
    hydra = HydraConfig.get()
    passing = str([sections[group] for group in USER_GROUPS])
    ours = _our_model(loader, hydra.job.config_name, hydra.runtime.choices.get("experiment"))
    for key, value in sections["model"].items():
        if (
            key in ALWAYS_PASSED
            or value == ours.get(key, value)
            or re.search(rf"\$\{{\.*model\}}|\bmodel\.{key}\b", passing)
        ):
            continue
        if not holds_a_run_with(Path(to_absolute_path(config.out)), key, value):
            name = architecture.get("name") or hydra.runtime.choices.get("architecture") or "own"
            raise UserError(
                f"model.{key} does not reach architecture={name}. Leave it at {ours[key]}, or pass it on under the "
                f"name that the architecture has for it: '+architecture.NAME=${{model.{key}}}'"
            )


@functools.cache
def _our_model(loader: ConfigLoader, main: str, experiment: str | None) -> dict[str, Any]:
    """The `model` section as those of the experiment's files make it that come with addnorm."""
    model: dict[str, Any] = {}
    overrides = [f"experiment={experiment}"] if experiment else []
    for entry in loader.compute_defaults_list(main, overrides, RunMode.RUN).defaults:
        path = entry.config_path or ""
        source = next(own for own in loader.get_sources() if own.is_config(path))
        if source.path == "blocks.configs" and path.startswith(("training", "experiment/")):
            model |= OmegaConf.to_container(source.load_config(path).config).get("model", {})  # type: ignore[union-attr]
    return model

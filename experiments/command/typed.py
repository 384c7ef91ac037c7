"""Refuses a typed key that would have no effect, or another one than it seems to have."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.utils import to_absolute_path
from omegaconf import DictConfig, OmegaConf

from ..errors import UserError
from ..settings import USER_GROUPS, TrainSettings
from .invocation import invocation

ALWAYS_PASSED = ("dim", "depth", "parameters")
SET_BY_INIT = ["init", "embed_std"]


def check_one_choice(arguments: list[str]) -> None:
    """Hydra would merge the files of a list into one choice."""
    for group, values in re.findall(rf"(?m)^\+*({'|'.join(USER_GROUPS)})=\[(.*)\]$", "\n".join(arguments)):
        raise UserError(f"{group} takes one name for each run. To sweep it, leave out the brackets: {group}={values}")


def check_reach(config: DictConfig, settings: TrainSettings) -> None:
    """An architecture gets only those `model` keys that its file, the ordering's or the norm's passes on."""
    if settings.architecture is None:
        return
    passing = OmegaConf.to_yaml(OmegaConf.masked_copy(config, list(USER_GROUPS)))
    for key in _typed_model_keys():
        if key in ALWAYS_PASSED or re.search(rf"\$\{{\.*model\}}|\bmodel\.{key}\b", passing):
            continue
        if not _was_stored(Path(to_absolute_path(settings.out)), key, getattr(settings.model, key)):
            raise UserError(
                f"model.{key} does not reach architecture={settings.architecture.name}. Take it out, or pass it on "
                f"under the name that the architecture has for it: '+architecture.NAME=${{model.{key}}}'"
            )


def _typed_model_keys() -> list[str]:
    typed = "\n".join(invocation.arguments)
    keys = re.findall(r"(?m)^\+*model\.(\w+)=", typed)
    keys += re.findall(r"(\w+)\s*:", " ".join(re.findall(r"(?m)^\+*model=(.*)", typed)))
    return keys + SET_BY_INIT * bool(re.search(r"(?m)^\+*init=", typed))


def _was_stored(out: Path, key: str, value: Any) -> bool:
    """An earlier release put such a key into its runs' names, so they can be resumed only with it."""
    for path in out / "config.yaml", *out.glob("*/config.yaml"):
        try:
            stored = yaml.safe_load(path.read_bytes())
            if stored["architecture"] and stored["model"][key] == value:
                return "design_lr_scale" not in stored["optim"]  # That key came with this check.
        except (OSError, yaml.YAMLError, KeyError, TypeError):
            continue
    return False

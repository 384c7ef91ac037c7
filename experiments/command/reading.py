"""Turns a config that Hydra has composed into checked settings."""

import re
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, read_write
from pydantic import ValidationError

from blocks.design import NORMS
from blocks.residual import NAMED

from ..errors import UserError
from ..settings import ARCHITECTURE_KEYWORDS, TASKS, WITH_OPTIONS, Choice, PapersSettings, Settings, TrainSettings


def read_settings(config: DictConfig) -> Settings:
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    if missing := OmegaConf.missing_keys(own):
        raise UserError(f"this experiment needs {' and '.join(f'{key}=' for key in sorted(missing))}.")
    _derive_ff_dim(own)
    values: Any = OmegaConf.to_container(own, resolve=True)
    if not isinstance(values.get("task"), str) or values["task"] not in TASKS:
        raise UserError(f"task must be one of {', '.join(TASKS)}. Start an experiment's file with `defaults: [train]`.")
    if values.get("architecture") == {"name": "transformer"}:
        values["architecture"] = None
    elif isinstance(values.get("architecture"), dict):
        chosen = HydraConfig.get().runtime.choices.get("architecture") if HydraConfig.initialized() else None
        values["architecture"].setdefault("name", chosen or "own")
    if values.get("norm") == {"name": "own"}:  # Without a name, the variants are named by their orderings alone.
        values["norm"] = {"name": "" if _has_its_own_norm(values) else "layer"}
    try:
        settings = TASKS[values["task"]].model_validate(values)
    except ValidationError as error:
        problems = [
            ".".join(map(str, problem["loc"]))
            + (" is missing" if problem["type"] == "missing" else f"={problem['input']}: {problem['msg']}")
            for problem in error.errors()
        ]
        raise UserError("; ".join(problems) + ".") from None
    for group, known in ("ordering", NAMED), ("norm", (*NORMS, "") if _has_its_own_norm(values) else NORMS):
        if (choice := getattr(settings, group)).is_ours:
            _check_ours(group, choice, known)
    if isinstance(settings, TrainSettings):
        if settings.report.runs:
            raise UserError("report.runs belongs to experiment=report.")
        if settings.architecture:
            _check_architecture(settings, settings.architecture)
        else:
            _check_sizes(settings)
    return settings


def _derive_ff_dim(config: DictConfig) -> None:
    """A value such as `2x` is a multiple of the width. It is set in the config, so an architecture gets the number."""
    ff_dim, dim = (
        OmegaConf.select(config, f"model.{key}", throw_on_resolution_failure=False) for key in ("ff_dim", "dim")
    )
    if isinstance(ff_dim, str) and re.fullmatch(r"\d+(\.\d+)?x", ff_dim):
        with read_write(config):
            config.model.ff_dim = round(float(ff_dim[:-1]) * dim) if isinstance(dim, (int, float)) else None


def _has_its_own_norm(values: dict[str, Any]) -> bool:
    return (values.get("architecture") or {}).get("_target_") == "blocks.experiments.huggingface.build"


def _check_ours(group: str, choice: Choice, known: Collection[str]) -> None:
    options = asdict(WITH_OPTIONS[choice.name]()) if choice.name in WITH_OPTIONS else {}
    if unknown := [key for key in choice.arguments if key not in options]:
        raise UserError(f"{choice.name} has {', '.join(unknown)} but no _target_ to pass them to.")
    if choice.name not in known:
        raise UserError(f"{group}={choice.name} is none of {', '.join(filter(None, known))}, and has no _target_.")
    choice.arguments.update(options | choice.arguments)  # A user's own file may name a design and omit its options.
    try:
        choice.as_ours()
    except (TypeError, ValueError) as error:
        raise UserError(f"{group}.{error}") from None


def _check_architecture(settings: TrainSettings, architecture: Choice) -> None:
    if isinstance(settings, PapersSettings):
        raise UserError("experiment=papers measures our own model, and takes no architecture=.")
    if architecture.is_ours:
        raise UserError(f"architecture={architecture.name} has no _target_.")
    if taken := [keyword for keyword in ARCHITECTURE_KEYWORDS if keyword in architecture.arguments]:
        raise UserError(f"architecture={architecture.name} sets {taken[0]}, which the experiment passes. Take it out.")


def _check_sizes(settings: TrainSettings) -> None:
    model = settings.model
    if model.parameters and isinstance(settings, PapersSettings):
        raise UserError("experiment=papers follows the papers' own sizes, and takes no model.parameters.")
    if model.parameters:
        return
    deepnets = [2] if isinstance(settings, PapersSettings) else []  # DeepNet's figure has two heads.
    for heads in model.heads, *deepnets:
        if model.dim % heads:
            raise UserError(f"model.heads={heads} must divide model.dim={model.dim}.")
        if model.positions == "rotary" and model.dim // heads % 2:
            raise UserError(f"model.positions=rotary needs an even model.dim / heads, got {model.dim} / {heads}.")

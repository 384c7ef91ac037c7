"""Has `save_pretrained` of transformers and diffusers record the rewired blocks that a model holds at that moment.

The model that is saved may be a whole that `rewire` never saw, and a plain model may share its config. Only the saving
itself sees the right modules, so that one method is wrapped. A model without a rewired block is saved as before.
"""

import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from . import configs
from .record import RECORD, record_of

MODELS = {"transformers": "PreTrainedModel", "diffusers": "ModelMixin"}
MARK = "_addnorm_rewired"
"""In the config of a rewired model of diffusers. It is never saved."""


class Library(str):
    """The name of a library whose `save_pretrained` is wrapped. Unpickling wraps it in that process too."""

    def __reduce__(self) -> Any:
        return wrapped, (str(self),)


def wrapped(library: str) -> Library:
    kind = getattr(importlib.import_module(library), MODELS[library])
    if not hasattr(kind.save_pretrained, RECORD):
        kind.save_pretrained = _recording(kind.save_pretrained)
    return Library(library)


def libraries_of(modules: Iterable[nn.Module]) -> list[str]:
    packages = {kind.__module__.partition(".")[0] for module in modules for kind in type(module).__mro__}
    return [library for library in MODELS if library in packages]


def is_pretrained(module: nn.Module, library: str = "transformers") -> bool:
    return library in libraries_of([module]) and isinstance(module, getattr(sys.modules[library], MODELS[library]))


def forget_source(model: nn.Module) -> None:
    """For a model that has just been rewired. PEFT and TRL would load the plain one by the name that it came from."""
    for module in filter(is_pretrained, remember_all(model)):
        module.name_or_path = module.config.name_or_path = ""


def remember_all(model: nn.Module) -> list[Any]:
    """For a config that is saved apart from its weights. Returns the libraries' models that hold rewired blocks."""
    holders = []
    for module in reversed(list(model.modules())):  # Of the models that share a config, the outermost counts.
        if any(is_pretrained(module, library) for library in MODELS) and (record := record_of(module)):
            _remember(module, record)
            holders.append(module)
    return holders


def _remember(model: Any, record: dict[str, Any] | None) -> None:
    if is_pretrained(model):
        family = configs.plain_class(model.config)
        configs.set_class(model.config, configs.config_class(family, json.dumps(record)) if record else family)
    elif record or MARK in model.config:  # A model of diffusers writes its config itself.
        model.register_to_config(**{MARK: True})
        model.to_json_string = functools.partial(config_of_diffusers, model)


def config_of_diffusers(model: Any) -> str:
    values, record = json.loads(type(model).to_json_string(model)), record_of(model)
    values.pop(MARK, None)
    if record is None and "optimization_step" in values:
        raise ValueError("EMAModel would save a plain model. Call its copy_to, and save the rewired model itself.")
    return configs.as_text(configs.for_diffusers(values, record) if record else values)


def _recording(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        record, config = record_of(model), getattr(model, "config", None)
        shared_class = type(config)
        if config is not None:
            _remember(model, record)
        try:
            return save(model, *args, **kwargs)
        finally:
            if record is None and type(config) is not shared_class:  # A rewired model shares this config.
                configs.set_class(config, shared_class)

    setattr(save_pretrained, RECORD, True)
    return save_pretrained

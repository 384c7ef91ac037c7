"""Has `save_pretrained` of transformers and diffusers record the rewired blocks that a model holds at that moment.

The model that is saved may be a part of the one that was rewired, or a whole that `rewire` never saw, and a plain model
may share its config. Only the saving itself sees the right modules, so those libraries' methods are wrapped. A model
without a rewired block is saved exactly as before.
"""

import functools
import gc
import importlib
import inspect
import json
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import nn

from . import adapters, weights
from .hooks import Rewired
from .record import RECORD, live_modules, record_of

MODEL_TYPE, FOLDER_CODE = "addnorm_rewired", "addnorm_rewired"
REPLACED = "model_type", "architectures", "auto_map"
"""The keys that tell loaders what to build. The record keeps their own values."""
GUARD = "transformers_weights"
ADVICE = (
    "this model is rewired, so load it with blocks.from_pretrained(ModelClass, folder), or with trust_remote_code=True"
)
_record: ContextVar[Any] = ContextVar("record")
"""While a model is being saved, its record or None."""


def watch() -> None:
    """Wrap the methods of those libraries that are loaded. Some parts are often loaded only after a model is."""
    for loaded, later in ("transformers.modeling_utils", "peft"), ("diffusers", "diffusers.training_utils"):
        if loaded in sys.modules:
            with suppress(ImportError):
                importlib.import_module(later)
    for module, kind, method, wrap in (
        ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _saving_a_model),
        ("transformers.configuration_utils", "PreTrainedConfig", "save_pretrained", _saving_a_config),
        ("transformers.modeling_utils", "PreTrainedModel", "load_adapter", adapters.loading_in_transformers),
        ("peft.peft_model", "PeftModel", "save_pretrained", adapters.saving),
        ("peft.utils.other", "ModulesToSaveWrapper", "adapter_state_dict_load_map", adapters.without_wiring),
        ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _saving_a_model),
        ("diffusers.configuration_utils", "ConfigMixin", "save_config", _saving_a_config),
        ("diffusers.training_utils", "EMAModel", "save_pretrained", _saving_an_average),
    ):
        owner = getattr(sys.modules.get(module), kind, None)
        if hasattr(owner, method) and not hasattr(getattr(owner, method), RECORD):
            wrapped = wrap(getattr(owner, method))
            setattr(wrapped, RECORD, True)
            setattr(owner, method, wrapped)


def _saving_a_model(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        from ...legacy.rewired import after_unpickling

        after_unpickling(model)
        record, keys = record_of(model), locked_keys(model)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        if record and call.arguments.get("state_dict") is not None:
            call.arguments["state_dict"] = dict(call.arguments["state_dict"])
            weights.lock(model, call.arguments["state_dict"], keys)
        token = _record.set(record)
        try:
            with model.register_state_dict_post_hook(lambda _, state, *__: weights.lock(model, state, keys)):
                result = save(*call.args, **call.kwargs)
        finally:
            _record.reset(token)
        if getattr(model, "_hf_peft_config_loaded", False) and call.arguments.get("is_main_process", True):
            adapters.lock_files(model, call.arguments["save_directory"], ["default"])
        return result

    return save_pretrained


def locked_keys(model: Any) -> list[str]:
    """One for each list of blocks, so that no part of the model loads as a plain one."""
    keys: dict[str, str] = {}
    for name, block in live_modules(model).items():
        if isinstance(block, Rewired) and (key := weights.key_to_lock(block)):
            keys.setdefault(name.rpartition(".")[0], f"{name}.{key}")
    return list(keys.values())


def _saving_a_config(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_config(config: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        path = Path(save_directory, getattr(config, "config_name", "config.json"))
        record = _record.get(...)
        if record is ...:  # A config that is saved alone goes on describing the weights beside it.
            record = _stored_record(path) or _record_of_its_model(config)
        result = save(config, save_directory, *args, **kwargs)
        if record is not None:
            _add_record(path, config, record)
        return result

    return save_config


def _saving_an_average(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(average: Any, *args: Any, **kwargs: Any) -> Any:
        if average.model_config is not None and any(map(locked_keys, _models_with(average.model_config))):
            raise ValueError("EMAModel would save a plain model. Call its copy_to, and save the rewired model itself.")
        return save(average, *args, **kwargs)

    return save_pretrained


def _record_of_its_model(config: Any) -> dict[str, Any] | None:
    """For weights that are saved apart from their config. A config does not know its model, so this looks for it."""
    models = [config] if isinstance(config, nn.Module) else _models_with(config)
    if not any(map(locked_keys, models)):
        return None
    if len({json.dumps(record_of(model)) for model in models}) > 1:
        raise ValueError("Models that are wired differently share this config. Call the model's own save_pretrained.")
    return (record_of(models[0]) or {}) | {"is_locked": False}


def _models_with(config: Any) -> list[Any]:
    gc.collect()
    modules = [own for own in gc.get_objects() if issubclass(type(own), nn.Module)]
    found = [own for own in modules if any(vars(own).get(name) is config for name in ("config", "_internal_dict"))]
    inner = {id(module) for model in found for module in list(model.modules())[1:]}
    return [model for model in found if id(model) not in inner and hasattr(model, "save_pretrained")]


def _stored_record(path: Path) -> dict[str, Any] | None:
    try:
        return json.loads(path.read_bytes()).get(RECORD)
    except (OSError, ValueError, AttributeError):
        return None


def _add_record(path: Path, config: Any, record: dict[str, Any]) -> None:
    values = json.loads(path.read_bytes())
    if "model_type" in values and record["format"] > 1:  # Then it is one of transformers.
        if values["model_type"] != MODEL_TYPE:
            record = record | {"replaced": [[key, values[key]] for key in REPLACED if key in values]}
            autos = {*values.get("auto_map", {}), *_auto_classes(config), "AutoConfig"}
            values["auto_map"] = {
                name: f"{FOLDER_CODE}.{name}" for name in autos if name.startswith(("AutoM", "AutoC", "AutoB"))
            }
            values["architectures"] = [f"Rewired{name}" for name in values.get("architectures") or []]
            values["model_type"] = MODEL_TYPE
        shutil.copyfile(Path(__file__).with_name("folder_code.py"), path.with_name(f"{FOLDER_CODE}.py"))
    for section in sections(values):
        section[GUARD] = ADVICE
    path.write_text(json.dumps(values | {RECORD: record}, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def sections(values: dict[str, Any]) -> list[dict[str, Any]]:
    """A config of transformers, and those of its parts. Each of its classes refuses to load one that has `GUARD`."""
    inner = [own for value in values.values() if isinstance(value, dict) for own in sections(value)]
    return [values, *inner] if "model_type" in values else []


def _auto_classes(config: Any) -> list[str]:
    from transformers.models.auto import modeling_auto

    mappings = {name: getattr(kind, "_model_mapping", None) for name, kind in vars(modeling_auto).items()}
    return [name for name, mapping in mappings.items() if mapping is not None and type(config) in mapping]

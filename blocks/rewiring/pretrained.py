"""`blocks.from_pretrained`: finds the record and the plain config in a folder of transformers or diffusers."""

import copy
import importlib
import os
from typing import Any

import torch
from torch import nn

from ..design import NormLike, OrderingLike
from . import configs
from .loading import Loading
from .record import FORMAT, RECORD

FILE_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def from_pretrained(
    model_class: Any,
    folder: str | os.PathLike[str],
    *,
    ordering: OrderingLike | None = None,
    norm: NormLike | None = None,
    **options: Any,
) -> Any:
    """Load a rewired model of transformers or diffusers from the folder that its `save_pretrained` wrote.

    The folder records the ordering and the wiring, so no example is needed. No code in the folder is run, unless the
    model's own family has some and you pass `trust_remote_code=True`.

    Args:
        model_class: A class of those libraries, such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
        folder: A local folder, or a name on the Hugging Face hub.
        ordering: Your own function or `Design` again, if the model was rewired to one.
        norm: Your own norm again, if you passed one to `rewire`.
        **options: Passed on to the library's `from_pretrained`, such as `dtype`.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, vocab_size=100)
        >>> blocks.rewire(LlamaForCausalLM(config), "mhc").save_pretrained("rewired")
        >>> model = blocks.from_pretrained(LlamaForCausalLM, "rewired")
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 100])
    """
    where = {name: options[name] for name in FILE_OPTIONS if name in options}
    wants_info = options.pop("output_loading_info", False)
    if hasattr(model_class, "load_config"):  # diffusers
        stored = model_class.load_config(folder, **where)
        record = checked_record(stored, folder)
        if not issubclass(model_class, nn.Module):  # Its AutoModel.
            model_class = getattr(importlib.import_module("diffusers"), stored["_class_name"])
    else:
        model_class, record, options = _for_transformers(model_class, folder, where, options)
    kind = Loading
    if record.get("format") != FORMAT:
        from ..legacy.rewired import OlderLoading as kind
    model, info = kind(record, ordering, norm, folder).load(model_class, options)
    return (model, info) if wants_info else model


def checked_record(stored: dict[str, Any], folder: Any) -> Any:
    if not isinstance(record := stored.get(RECORD), dict):
        raise ValueError(f"{folder} records no rewiring. Load a plain model or an adapter with its own library.")
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise ValueError(f"{folder} has format {record['format']}, from a newer addnorm. Upgrade to load it.")
    return record


def family_of(stored: dict[str, Any], folder: Any, where: dict[str, Any], trusts: bool) -> Any:
    """The class of a plain config of transformers with these values, or None."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if trusts and "AutoConfig" in stored.get("auto_map", {}):
        return get_class_from_dynamic_module(stored["auto_map"]["AutoConfig"], folder, **where)
    return CONFIG_MAPPING[stored["model_type"]] if stored.get("model_type") in CONFIG_MAPPING else None


def _for_transformers(model_class: Any, folder: Any, where: Any, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The concrete class, the record, and options that hold the family's own config."""
    import transformers

    given, trusts = options.pop("config", None), bool(options.get("trust_remote_code"))
    stored = transformers.PreTrainedConfig.get_config_dict(folder, **where)[0]
    record = checked_record(stored, folder)
    if isinstance(given, transformers.PreTrainedConfig):  # An Auto class has read it, and a user may have changed it.
        stored = given.to_dict()
        hidden = {key[1:].removesuffix("_internal"): own for key, own in vars(given).items() if "_internal" in key}
        options = {key: value for key, value in hidden.items() if value is not None} | options
    elif given is not None:
        raise TypeError(f"config must be a config of transformers, got {type(given).__name__}.")
    stored = configs.without_record(stored)
    if (kind := family_of(stored, folder, where, trusts) or getattr(model_class, "config_class", None)) is None:
        raise ValueError(f"transformers has no family {stored.get('model_type')}. Pass its class, or trust its code.")

    # As transformers does, the keys that the config has are taken out of the options.
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype", "quantization_config", *where) if key in options}
    config, options = kind.from_dict(stored, return_unused_kwargs=True, name_or_path=str(folder), **options)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            model_class = type(model_class.from_config(copy.deepcopy(config), trust_remote_code=trusts))
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    config = next((part for part in parts if type(part) is model_class.config_class), config)
    return model_class, record, options | own | {"config": config}

"""Keeps a rewired model's PEFT adapter from loading onto another wiring. `saving.watch` applies these wrappers.

The adapter's file gets each block's wiring, and one LoRA matrix in it is locked, as `weights.py` describes.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from . import weights
from .hooks import Rewired
from .record import live_modules
from .running import Rewiring

PREFIX = "base_model.model."
"""The start of the keys in an adapter's file."""


def _blocks(model: Any) -> dict[str, Any]:
    """By the start of their keys in an adapter's file."""
    found = {name: own for name, own in live_modules(model).items() if isinstance(own, Rewired)}
    return {f"{PREFIX}{name.removeprefix(PREFIX)}.": block for name, block in found.items()}


def lock_files(model: Any, folder: Any, names: list[str]) -> None:
    import safetensors.torch

    blocks, folders = _blocks(model), [Path(folder, "" if name == "default" else name) for name in names]
    for path in [path for own in folders for path in own.glob("adapter_model.*")] if blocks else []:
        is_safe, new = path.suffix == ".safetensors", path.with_name("adapter.partial")
        state = safetensors.torch.load(path.read_bytes()) if is_safe else torch.load(path, weights_only=True)
        state |= {f"{start}rewiring.{weights.KEY}": weights.wiring_of(own.rewiring) for start, own in blocks.items()}
        keys = [key for key in sorted(state) if key.startswith(tuple(blocks)) and ".lora_A." in key]
        weights.lock(model, state, [key for key in keys if state[key].dim() == 2][:1])
        if is_safe:
            safetensors.torch.save_file(state, new, {"format": "pt"})
        else:
            torch.save(state, new)
        new.replace(path)


def saving(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        result, call = save(model, *args, **kwargs), inspect.signature(save).bind(model, *args, **kwargs).arguments
        if call.get("is_main_process", True):
            lock_files(model, call["save_directory"], call.get("selected_adapters") or list(model.peft_config))
        return result

    return save_pretrained


def loading_in_transformers(load: Callable[..., Any]) -> Callable[..., Any]:
    """Its `load_adapter` goes past `load_state_dict`, where a block would unlock its weights."""

    @functools.wraps(load)
    def load_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
        call, blocks = inspect.signature(load).bind(model, *args, **kwargs), _blocks(model)
        source = call.arguments.get("peft_model_id")
        if blocks and source is not None and call.arguments.get("adapter_state_dict") is None:
            from peft import load_peft_weights

            state = load_peft_weights(str(source), "cpu", **call.arguments.get("adapter_kwargs") or {})
            for start, block in blocks.items():
                wiring = weights.decoded(state.pop(f"{start}rewiring.{weights.KEY}", None))
                if found := weights.difference(block.rewiring, wiring):
                    raise ValueError(f"This adapter is for another ordering: {found}.")
            call.arguments["adapter_state_dict"] = {
                key: own[0] if ".lora_A." in key and own.dim() == 3 and len(own) == 1 else own
                for key, own in state.items()
            }
        return load(*call.args, **call.kwargs)

    return load_adapter


def without_wiring(load_map: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT demands every key of a saved module, and an adapter of format 1 has no wiring. The block checks any."""

    @functools.wraps(load_map)
    def adapter_state_dict_load_map(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        keys, is_ours = load_map(wrapper, *args, **kwargs), isinstance(wrapper.original_module, Rewiring)
        return {key: keys[key] for key in keys if not (is_ours and key == weights.KEY)}

    return adapter_state_dict_load_map

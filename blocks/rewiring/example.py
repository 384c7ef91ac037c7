"""Runs a model's example in the same way every time, and compares what comes out."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import quietly
from .saving import is_pretrained
from .stand_ins import StandIns


def runner(model: nn.Module, example: Any, stand_ins: StandIns) -> Callable[..., Any]:
    """A function that runs the example, in eval mode and without gradients."""
    example = _example_for(model) if example is None else example
    if example is None:
        raise TypeError("rewire needs the inputs of one call of this model. Pass example=(x,) or example=dict(...).")
    if not isinstance(example, (tuple, Mapping)):
        raise TypeError(f"example must be a tuple or a dict of arguments, such as (x,), got {type(example).__name__}.")

    def run(watching: Any = None) -> Any:
        args, kwargs = ((), example) if isinstance(example, Mapping) else (example, {})
        with quietly(model), torch.random.fork_rng(devices=[]), stand_ins.in_place():
            args, kwargs = tuple(map(_cloned, args)), {name: _cloned(value) for name, value in kwargs.items()}
            with watching or nullcontext():  # It sees the model's own weights, and not their stand-ins.
                return model(*args, **kwargs)

    return run


def _example_for(model: Any) -> dict[str, Tensor] | None:
    """Seven tokens, so that no axis has the size of a design's four streams."""
    if not is_pretrained(model) or model.main_input_name != "input_ids":
        return None
    weight = model.get_input_embeddings().weight
    ids = torch.arange(5, 19, device="cpu" if weight.is_meta else weight.device).view(2, 7) % len(weight)
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {})


def _cloned(value: Any) -> Any:
    """The model may change its input in place, or fill a cache."""
    if isinstance(value, Tensor):
        return value.clone()
    with suppress(Exception):  # Not everything can be copied. If it then changes, the check refuses the model.
        return copy.deepcopy(value)
    return value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (tuple, list)) else []
    return [tensor for item in items for tensor in tensors_in(item)]


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest norm of a difference, over the norm of the expected tensor. Masked logits may be infinite."""
    distances = [0.0]
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    for new, old in zip(found, expected, strict=True):
        new, old = new.float(), old.float()
        difference = torch.where(new == old, 0, new - old).norm()
        distances.append((difference / old.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)).item())
    return math.nan if any(map(math.isnan, distances)) else max(distances)

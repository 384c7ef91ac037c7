"""Keeps the weights of a rewired model from loading into a model that is wired otherwise.

Each block's state dict has a tensor that spells out its wiring, so a strict load fails elsewhere. transformers, its
`Trainer` and PEFT load with `strict=False`, which only a wrong shape stops. So in what they save, one weight is
*locked*: it has a further axis of size 1, which only a rewired block takes off.
"""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from ...norms import formula_of
from ...orderings import PLACES
from ...state_dicts import computes, described
from .norm_functions import parameter_names

FORMAT = 2
KEY, SIZE = "wiring", 256
"""A block's wiring is JSON, padded to this many bytes."""


def wiring_of(rewiring: Any) -> Tensor:
    steps = [[computes(own)[part] for part in ("terms", "design")] for own in rewiring.wrappers]
    computed = json.dumps([steps, bool(rewiring.last_wrapper.ordering.final_norm), *_new_norms(rewiring)])
    name = " with ".join([described(rewiring.wrappers[0]), *_new_norms(rewiring)[:1]])
    name = name.encode("ascii", "replace").decode()[:120]
    digest = hashlib.sha256(computed.encode()).hexdigest()[:16]
    return _encoded({"format": rewiring.format, "ordering": name, "sha256": digest})


def _new_norms(rewiring: Any) -> list[str]:
    """Those of `rewire(norm=...)`. A user's own are known by their class."""
    if rewiring.origin is None or rewiring.origin.norm is None:
        return []
    norms = [getattr(wrapper, place) for wrapper in rewiring.wrappers for place in PLACES]
    return [formula_of(norm) or type(norm).__name__ for norm in norms if norm is not None]


def _encoded(values: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(values).ljust(SIZE).encode()), dtype=torch.uint8, device="cpu")


def decoded(wiring: Tensor | None) -> dict[str, Any] | None:
    """None if there is none, or if other code has spoilt it, as by averaging it with zeros."""
    try:
        values = json.loads(bytes(wiring.float().round().byte().tolist()))  # type: ignore[union-attr]
        return values if {"format", "ordering", "sha256"} <= values.keys() else None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


def difference(rewiring: Any, stored: dict[str, Any] | None) -> str | None:
    own: Any = decoded(wiring_of(rewiring))
    if stored is None or (stored["sha256"], stored["format"]) == (own["sha256"], own["format"]):
        return None
    formats = f", in format {stored['format']} against {own['format']}" if stored["sha256"] == own["sha256"] else ""
    return f"{rewiring.name} was saved from {stored['ordering']}, but is {own['ordering']}{formats}"


def check_wiring(rewiring: Any, wiring: Tensor | None, unexpected: list[str], errors: list[str]) -> None:
    """Report a difference to `load_state_dict`. One from a folder counts under strict=False too."""
    if (found := difference(rewiring, stored := decoded(wiring))) and stored:
        (errors if stored.get("is_locked") else unexpected).append(found)


def lock(model: nn.Module, state: dict[str, Any], keys: list[str]) -> None:
    """Lock these weights, for a folder."""
    for key in set(keys) & state.keys():
        state[key] = (_offloaded(model, key) if state[key].is_meta else state[key])[None]
    for key in [key for key in state if key.endswith(f".rewiring.{KEY}")]:
        if stored := decoded(state[key]):
            state[key] = _encoded(stored | {"is_locked": True})


def _offloaded(model: nn.Module, key: str) -> Tensor:
    from accelerate.utils import align_module_device

    with align_module_device(model.get_submodule(key.rpartition(".")[0]), "cpu"):
        return model.get_parameter(key).detach().clone()


def unlock(block: nn.Module, state: dict[str, Any], prefix: str) -> None:
    for name, parameter in block.named_parameters():
        if getattr(state.get(prefix + name), "shape", None) == (1, *parameter.shape):
            state[prefix + name] = state[prefix + name][0]


def key_to_lock(block: Any) -> str | None:
    """A norm's weight, or else a vector if the block has one, because loaders neither merge nor quantize those."""
    norms = [name for step in block.rewiring.steps for names in step.norms.values() for name in names]
    keys = [key for norm in norms for key in parameter_names(block, norm)]
    others = [key for key, _ in block.named_parameters() if not key.startswith("rewiring.")]
    return next(iter(keys or sorted(others, key=lambda key: block.get_parameter(key).dim())), None)

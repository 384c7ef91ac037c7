"""The tensor in each block's state dict that spells out its wiring, so that its weights load into no other."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from ..norms import formula_of
from ..orderings import PLACES
from ..state_dicts import computes, described

RULES = 3
"""The version of the rules by which `rewire` wires a block. A stored block keeps the version that it had."""
KEEPS_BRANCH_NORMS = 3
"""From this version on, a design leaves a norm on a model's branch where it is."""
KEY, SIZE = "wiring", 256
"""The tensor holds the bytes of a padded JSON text. They are floats, so that a state dict can be averaged."""


class OtherWiring(ValueError):
    """Weights were saved under another wiring than the one that they are being loaded into."""


def wiring_of(rewiring: Any) -> Tensor:
    text = json.dumps(_fields(rewiring)).ljust(SIZE)
    return torch.tensor(list(text.encode()), dtype=torch.float32, device="cpu")


def _fields(rewiring: Any) -> dict[str, Any]:
    steps = [[computes(own)[part] for part in ("terms", "design")] for own in rewiring.wrappers]
    computed = json.dumps([steps, bool(rewiring.last_wrapper.ordering.final_norm), *_new_norms(rewiring)])
    name = " with ".join([described(rewiring.wrappers[0]), *_new_norms(rewiring)[:1]])
    name = name.encode("ascii", "replace").decode()[:120]
    digest = hashlib.sha256(computed.encode()).hexdigest()[:16]
    return {"format": rewiring.format, "ordering": name, "sha256": digest, "bypassed": rewiring.bypassed}


def _new_norms(rewiring: Any) -> list[str]:
    """Those of `rewire(norm=...)`. A user's own are known by their class."""
    if rewiring.origin is None or rewiring.origin.norm is None:
        return []
    norms = [getattr(wrapper, place) for wrapper in rewiring.wrappers for place in PLACES]
    return [formula_of(norm) or type(norm).__name__ for norm in norms if norm is not None]


def decoded(wiring: Any) -> dict[str, Any] | None:
    """None if other code has spoilt the tensor, as by averaging it with zeros."""
    try:
        values = json.loads(bytes(wiring.float().round().byte().tolist()))
        return values if {"format", "ordering", "sha256"} <= values.keys() else None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return None


def difference(rewiring: Any, wiring: Tensor | None) -> str | None:
    if (stored := decoded(wiring)) is None:
        return None
    own, saved = _fields(rewiring), f"{rewiring.name} was saved from {stored['ordering']}"
    if stored["sha256"] != own["sha256"]:
        return f"{saved}, but is {own['ordering']}"
    if min(stored["format"], 2) != min(own["format"], 2):  # What later versions changed shows in the digest.
        return f"{saved} under version {stored['format']} of rewire's rules, but has version {own['format']}"
    if len({stored.get("bypassed"), own["bypassed"]} - {None}) > 1:
        return f"{saved} with {stored['bypassed']} of its final norms bypassed, but this model has {own['bypassed']}"
    return None


def check(rewiring: Any, wiring: Tensor | None, errors: list[str]) -> None:
    """Report the first difference to `load_state_dict` as an error, which counts under `strict=False` too."""
    advice = f"If you mean to change the wiring, drop the keys that end in 'rewiring.{KEY}', and pass strict=False."
    if (found := difference(rewiring, wiring)) and not any(error.endswith(advice) for error in errors):
        errors.append(f"{found}. {advice}")

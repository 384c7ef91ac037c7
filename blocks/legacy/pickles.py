"""Brings an unpickled module up to date. Pickle fills its attributes without calling `__init__`."""

import copy
from typing import Any

from torch import nn

from .. import norms
from ..conversion.converted import Converted, converted_class
from ..conversion.formulas import pytorchs_formula
from ..initialising import EMPTY, claim
from ..residual import SublayerWrapper
from ..rewiring.running import Rewiring
from ..stack import Block
from ..streams.attnres import SourceStep, row_counter
from ..transformer import TransformerBlock, sublayers
from .rewired import upgrade_rewiring

# Each with the value that means "as before". A default on the class would hide a submodule of that name.
ADDED_ATTRIBUTES: dict[type, dict[str, Any]] = {
    norms.ZeroCenteredNorm: {"memory_efficient": False},
    norms.DynamicTanh: {"start": 0.5},
    SublayerWrapper: {"ordering_name": "", "awaits_scaling": False}
    | dict.fromkeys(["design", "dim", "drop_path", "layer_scale", "stream_dtype", "model_dtype", "deepnorm_depth"]),
    sublayers.SelfAttention: {"rotary_base": None, "kv_heads": None, "backend": "reference"},
    TransformerBlock: {
        "names": ("attention", "feed_forward"),
        "gate_names": {"attention": "gate", "feed_forward": "gate"},
    },
}


def upgrade(module: Any) -> None:
    for kind, added in ADDED_ATTRIBUTES.items():
        for name, value in added.items() if isinstance(module, kind) else ():
            if not hasattr(module, name):
                setattr(module, name, copy.copy(value))
    if isinstance(module, sublayers.FeedForward) and isinstance(module.activation, sublayers.SwiGLU):
        vars(module.activation).setdefault("backend", "reference")
    if isinstance(module, SourceStep):
        module.row_counter = row_counter(module.rows)  # Also because `map_location` may have moved it.
    if isinstance(module, Block) and vars(module).pop("awaits_scaling", False):
        for name in module.names:
            module.wrapper_of(name).awaits_scaling = True
    if isinstance(module, Rewiring) and not hasattr(module, "libraries"):
        upgrade_rewiring(module)
    if vars(module).pop("_habits", None) is not None:
        _convert_again(module)
    if EMPTY not in vars(module) and not isinstance(type(module), Converted):
        claim(module._parts())


def _convert_again(norm: Any) -> None:
    """Up to format 3, a converted norm of PyTorch's was a plain one of ours with `_habits`."""
    norm.__class__ = converted_class(norm.__class__, isinstance(norm, nn.RMSNorm), None)
    added = {"_backend_name": "backend", "_formula": pytorchs_formula(norm)}
    vars(norm).update(added, _added=["backend", *added, "_added"])

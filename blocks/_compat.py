"""What only old pickles need. Importing this file installs it, and no other code may rely on it.

A pickle names its classes and functions by their module, and fills an object's attributes without calling `__init__`.
A pickled FX graph calls functions by name, and passes their arguments as the code of its release did.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import calls, conversion, layout, masks, norms, orderings, residual, sublayers, transformer
from .conversion import converted, formulas


class Projection(nn.Linear):
    """Format 1 stored a subclass where a stack now has a plain `nn.Linear`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        sublayers.initialise_with(self, state["scales"], state["init"])
        self.__class__ = nn.Linear  # type: ignore[assignment]


class RecastRMSNorm(norms.RMSNorm):
    """Format 1 stored this in the place of a converted class such as T5's or Llama's."""

    result_dtype: str

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype if self.result_dtype == "weight" else torch.promote_types(x.dtype, self.weight.dtype)
        return super().forward(x.to(torch.promote_types(x.dtype, dtype))).to(dtype)


def _result_of(sublayer: Any, inner: Tensor, input_is_x: bool) -> Any:
    return calls.call_or_output(sublayer, inner, input_is_x)


def _branch_of(result: Any, x: Tensor, check_shape: bool) -> Tensor:
    branch = calls.first_of(result)
    return calls.checked_branch(branch, x) if check_shape else branch


def _in_dtype_of(parameter: Tensor | None, tokens: Tensor) -> Tensor:
    return tokens if parameter is None else tokens.to(parameter.dtype)


MOVED_MODULES = {"blocks.converted": converted, "blocks.formulas": formulas}
# By the module in which a release had them.
MOVED_NAMES: dict[Any, dict[str, Any]] = {
    conversion: {"RecastRMSNorm": RecastRMSNorm},
    residual: {
        "final_norm": layout.final_norm,
        "_branch_of": _branch_of,
        "_in_dtype_of": _in_dtype_of,
        "_in_place_of_branch": calls.with_first,
        "_result_of": _result_of,
    },
    sublayers: {"Projection": Projection, "_attend": masks.attend},
    transformer: {"_check_mask": masks.check_padding},
}
# Each with the value that means "as before".
ADDED_ATTRIBUTES: dict[Any, dict[str, Any]] = {
    orderings.Position: {"_sublayer": None, "sublayers": 2},
    norms.ZeroCenteredNorm: {"memory_efficient": False},
    norms.DynamicTanh: {"start": 0.5},
    residual.SublayerWrapper: dict.fromkeys(
        ["design", "dim", "drop_path", "layer_scale", "stream_dtype", "model_dtype"]
    ),
    sublayers.SelfAttention: {"rotary_base": None, "kv_heads": None, "backend": "reference"},
    sublayers.SwiGLU: {"backend": "reference"},
    transformer.TransformerBlock: {
        "names": ("attention", "feed_forward"),
        "gate_names": {"attention": "gate", "feed_forward": "gate"},
    },
    transformer.TransformerStack: {"restores_dtype": False},
}


def _filling_in(kind: type, added: dict[str, Any]) -> Callable[[Any, dict[str, Any]], None]:
    """A `__setstate__`. A default on the class would not do, because it would hide a submodule of that name."""
    restore: Any = getattr(kind, "__setstate__", None)

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        if restore:
            restore(self, state)
        else:
            vars(self).update(state)
        for name, value in added.items():
            if not hasattr(self, name):
                setattr(self, name, copy.copy(value))

    return __setstate__


sys.modules.update(MOVED_MODULES)
for _module, _names in MOVED_NAMES.items():
    for _name, _value in _names.items():
        setattr(_module, _name, _value)
for _kind, _added in ADDED_ATTRIBUTES.items():
    _kind.__setstate__ = _filling_in(_kind, _added)

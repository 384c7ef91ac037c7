"""What only old pickles and state dicts need. Importing this file installs it, and no other code may rely on it.

A pickle names its classes and functions by their module, and fills an object's attributes without calling `__init__`.
A pickled FX graph calls functions by name, and passes their arguments as the code of its release did.
"""

import copy
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import calls, conversion, layout, norms, orderings, residual, transformer
from .conversion import converted, formulas, habits, subclasses
from .conversion.rewiring import format1, hooks, pretrained, running, saving, state, weights
from .design import Site
from .kernels.choice import normalize
from .state_dicts import RECORD
from .streams import mhc, sums
from .transformer import caching, masks, preset, rotary, sublayers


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


def _normalize_axes(
    shape: Any,
    x: Tensor,
    s: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    center: bool,
    backend: str,
    memory_efficient: bool = False,
) -> Tensor:
    x, weight, bias, s = norms.flattened(shape, x, weight, bias, s)
    return norms.unflattened(shape, normalize(x, s, weight, bias, eps, center, backend, False, memory_efficient)[0])


def _manifold_read(
    streams: Tensor, z: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float, rounds: int, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    z = z * sums.inverse_rms(streams.flatten(-2), eps)
    pre, post, mix = mhc.coefficients(z, bias, scale, n=streams.shape[-2], e=e, rounds=rounds)
    return *sums.read_and_mix(streams, pre, mix), post


def _convert_again(norm: Any) -> None:
    """Up to format 3, a converted norm of PyTorch's was a plain one of ours with `_habits`."""
    if vars(norm).pop("_habits", None) is not None:
        norm.__class__ = converted.converted_class(norm.__class__, isinstance(norm, nn.RMSNorm), None)
        added = {"_backend_name": "backend", "_formula": formulas.pytorchs_formula(norm)}
        vars(norm).update(added, _added=["backend", *added, "_added"])


def _noting_older_scale(build: Callable[..., None]) -> Callable[..., None]:
    """Up to format 3, a deepnorm wrapper that was built by hand always counted two sublayers to a block."""

    @functools.wraps(build)
    def __init__(self: Any, dim: Any, ordering: Any = "post", *args: Any, **options: Any) -> None:
        build(self, dim, ordering, *args, **options)
        is_deepnorm = isinstance(ordering, str) and ordering == "deepnorm"
        if is_deepnorm and not isinstance(dim, Site) and options.get("residual_scale") is None:
            older = (2 * (options.get("depth") or len(options["sublayers"]))) ** 0.25
            if older != self.ordering.residual_scale:
                self.register_load_state_dict_pre_hook(functools.partial(_take_older_scale, older))

    return __init__


def _take_older_scale(older: float, wrapper: Any, state: Any, prefix: str, metadata: Any, *reports: Any) -> None:
    """For the weights of those releases, and for those that were trained on from them."""
    name, record, unexpected = "older deepnorm", metadata.get(RECORD), reports[2]
    if record:
        is_older = record["described"].startswith(f"{name}(norm_out, residual_scale={older:.6g}")
    elif is_older := "version" in metadata:
        warnings.warn(
            f"These deepnorm weights are from before addnorm 0.3.0, so they get its residual_scale of {older:.6g}. "
            "If they were trained with another, pass it to the wrapper as residual_scale=.",
            stacklevel=2,
        )
    elif any(key.startswith(prefix) for key in state) and not any("deepnorm weights" in key for key in unexpected):
        unexpected.append(
            "These deepnorm weights have lost the record of their residual scale, as in dict(state) or safetensors. "
            f"Pass it to the wrapper. The default was residual_scale={older} before addnorm 0.3.0, "
            "and is residual_scale=steps ** 0.25 since then, where steps counts the sublayers of all blocks"
        )
    if is_older:
        wrapper.ordering, wrapper.ordering_name = dataclasses.replace(wrapper.ordering, residual_scale=older), name


class RefusesPlainLoading:
    """Format 1 mixed this into the class of a rewired model's config, which held the record."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != saving.RECORD}  # type: ignore[misc]


def _no_longer_needed(*_: Any) -> None:
    """For hooks of format 1."""


def _restore_rewiring(rewiring: Any, values: dict[str, Any]) -> None:
    nn.Module.__setstate__(rewiring, values)
    if "end_scale" not in values:
        rewiring.format, rewiring.origin, rewiring.layer, rewiring.end_scale = 1, None, None, 1.0
        design = rewiring.wrapper_of(rewiring.names[0]).design
        rewiring.continues_a_state = (
            None if design is not None and not hasattr(design, "is_first") else not getattr(design, "is_first", True)
        )
        rewiring.wiring = nn.Buffer(torch.zeros(weights.SIZE, dtype=torch.uint8))
    saving.watch()


def _loading_format_1(load: Callable[..., None]) -> Callable[..., None]:
    def _load_from_state_dict(block: Any, values: dict[str, Any], prefix: str, metadata: Any, *others: Any) -> None:
        format1.before_loading(block, values, prefix, knows_its_modules="version" in metadata)
        load(block, values, prefix, metadata, *others)

    return _load_from_state_dict


MOVED_MODULES = {
    "blocks.converted": converted,
    "blocks.formulas": formulas,
    "blocks.caching": caching,
    "blocks.masks": masks,
    "blocks.rotary": rotary,
    "blocks.sublayers": sublayers,
    "blocks.conversion.rewiring.subclasses": subclasses,
}
# By the module in which a release had them.
MOVED_NAMES: dict[Any, dict[str, Any]] = {
    conversion: {"RecastRMSNorm": RecastRMSNorm},
    mhc: {"manifold_read": _manifold_read},
    norms: {"imitate": habits.imitate, "_normalize_axes": _normalize_axes, "_one_plus": norms.one_plus},
    pretrained: {"RefusesPlainLoading": RefusesPlainLoading, "_with_summaries": state.return_tokens},
    running: {
        name: getattr(hooks, name)
        for name in ["Borrowed", "Rewired", "stand_aside", "give_tokens", "give_stream", "give_input"]
    }
    | dict.fromkeys(["keep_input", "refuse_a_state"], _no_longer_needed),
    residual: {
        "final_norm": layout.final_norm,
        "_branch_of": _branch_of,
        "_in_dtype_of": _in_dtype_of,
        "_in_place_of_branch": calls.with_first,
        "_result_of": _result_of,
    },
    sublayers: {"Projection": Projection, "_attend": masks.attend},
    transformer: {
        "_check_mask": masks.check_padding,
        "_check_input": preset._check_input,
        "_refuse_memory": preset._refuse_memory,
    },
}
# Each with the value that means "as before".
ADDED_ATTRIBUTES: dict[Any, dict[str, Any]] = {
    orderings.Position: {"_sublayer": None, "sublayers": 2, "_counts": None},
    norms.LayerNorm: {},
    norms.RMSNorm: {},
    norms.ZeroCenteredNorm: {"memory_efficient": False},
    norms.DynamicTanh: {"start": 0.5},
    residual.SublayerWrapper: dict.fromkeys(
        ["design", "dim", "drop_path", "layer_scale", "stream_dtype", "model_dtype"]
    )
    | {"ordering_name": "", "awaits_scaling": False},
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
        _convert_again(self)

    return __setstate__


sys.modules.update(MOVED_MODULES)
running.Rewiring.__setstate__ = _restore_rewiring  # type: ignore[method-assign]
hooks.Rewired._load_from_state_dict = _loading_format_1(hooks.Rewired._load_from_state_dict)  # type: ignore[method-assign]
saving.BEFORE_SAVING.append(format1.after_unpickling)
residual.SublayerWrapper.__init__ = _noting_older_scale(residual.SublayerWrapper.__init__)  # type: ignore[method-assign]
for _module, _names in MOVED_NAMES.items():
    for _name, _value in _names.items():
        setattr(_module, _name, _value)
for _kind, _added in ADDED_ATTRIBUTES.items():
    _kind.__setstate__ = _filling_in(_kind, _added)

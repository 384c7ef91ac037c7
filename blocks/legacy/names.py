"""The classes and functions that old pickles ask for, by the module and name that they had then.

A pickled FX graph calls functions by name too, and passes their arguments as the code of its release did.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from .. import calls, conversion, layout, norms, residual, stack, subclasses, transformer
from ..conversion import converted, formulas, habits
from ..initialising import claim
from ..kernels.choice import normalize
from ..rewiring import ending, hooks, pretrained, record, running, state
from ..streams import mhc, sums
from ..transformer import caching, masks, preset, rotary, sublayers
from . import rewired
from .deepnorm import take_older_scale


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


def imitate(
    table: Any, shape: Any, x: Any, weight: Any, bias: Any, eps: Any, center: bool, backend: str, plus_one: bool = False
) -> Tensor:
    """Up to format 4, the graph of a converted norm held a table of its habits."""
    device = x.device.type
    has_autocast = not x.is_cpu and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    case = x.dtype, None if weight is None else weight.dtype, torch.get_autocast_dtype(device) if has_autocast else None
    return formulas.normalize_as(
        table.get(case, (x.dtype, True)), shape, x, weight, bias, eps, center, backend, plus_one
    )


def _refusing_to_train(branch: Tensor) -> Tensor:
    """In the graph of a wrapper that awaited `scale_init_`. Only its backward pass raised."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(residual.UNSCALED)

    branch = branch.clone()
    if branch.requires_grad:
        branch.register_hook(refuse)
    return branch


def _take_older_scale(older: float, wrapper: Any, state: Any, prefix: str, metadata: Any, *_: Any) -> None:
    """A hook of format 4."""
    wrapper.deepnorm_depth = round(older**4 / 2)
    take_older_scale(wrapper, metadata)


def _apply_alone(norm: nn.Module, *arguments: Any, **options: Any) -> nn.Module:
    """In format 4, this stood for the method `_apply` of a user's norm on the meta device."""
    del vars(norm)["_apply"]
    if layout.ENDS_A_STACK in vars(norm):
        claim(norm.modules())
        layout.as_an_end(norm)
    return norm._apply(*arguments, **options)


class RefusesPlainLoading:
    """Format 1 mixed this into the class of a rewired model's config, which held the record."""

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != record.RECORD}  # type: ignore[misc]


def _no_longer_needed(*_: Any) -> None:
    """For hooks whose work is done elsewhere now."""


_check_filled = _no_longer_needed
MOVED_MODULES = {
    "blocks._compat": sys.modules[__name__],
    "blocks.materializing": sys.modules[__name__],
    "blocks.habits": sys.modules[__name__],
    "blocks.conversion.subclasses": subclasses,
    "blocks.converted": converted,
    "blocks.formulas": formulas,
    "blocks.caching": caching,
    "blocks.masks": masks,
    "blocks.rotary": rotary,
    "blocks.sublayers": sublayers,
    "blocks.conversion.rewiring.subclasses": subclasses,
    **{
        name.replace("blocks", "blocks.conversion"): module
        for name, module in list(sys.modules.items())
        if name.startswith("blocks.rewiring.")
    },
}
_HOOKS_ON_NORMS: dict[str, Any] = dict.fromkeys(["stand_aside", "give_tokens", "give_stream"], rewired.retired_hook) | {
    "_keeping_the_stream": rewired.unwrapped_hook,
    "give_input": ending.NewEnd(None, None, None, None),
}
# By the module in which a release had them.
MOVED_NAMES: dict[Any, dict[str, Any]] = {
    conversion: {"RecastRMSNorm": RecastRMSNorm},
    formulas: {"imitate": imitate},
    habits: {"imitate": imitate},
    hooks: _HOOKS_ON_NORMS,
    mhc: {"manifold_read": _manifold_read},
    norms: {"imitate": imitate, "_normalize_axes": _normalize_axes, "_one_plus": norms.one_plus},
    pretrained: {"RefusesPlainLoading": RefusesPlainLoading, "_with_summaries": state.return_tokens},
    running: {"Borrowed": hooks.Borrowed, "Rewired": hooks.Rewired}
    | _HOOKS_ON_NORMS
    | dict.fromkeys(["keep_input", "mark_state", "refuse_a_state"], _no_longer_needed),
    residual: {
        "final_norm": layout.final_norm,
        "_branch_of": _branch_of,
        "_in_dtype_of": _in_dtype_of,
        "_in_place_of_branch": calls.with_first,
        "_refusing_to_train": _refusing_to_train,
        "_result_of": _result_of,
    },
    stack: {"_note_loading": _no_longer_needed},
    sublayers: {"Projection": Projection, "_attend": masks.attend},
    transformer: {
        "_check_mask": masks.check_padding,
        "_check_input": preset._check_input,
        "_refuse_memory": preset._refuse_memory,
    },
}


sys.modules.update(MOVED_MODULES)
for _module, _names in MOVED_NAMES.items():
    vars(_module).update(_names)

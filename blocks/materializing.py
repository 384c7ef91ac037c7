"""Gives our parameters their initial values as they leave the meta device, since no other code knows them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from .kernels.private import require_in_graph

LOADED = "_is_hf_initialized"
"""transformers sets this on each tensor that it has loaded, and on each module once it has initialised the rest."""
WAS_META = "_was_on_meta"
"""Marks a module until it is initialised, because transformers replaces its tensors without a call of `_apply`."""


class Materializing(nn.Module):
    """After `to_empty`, or after transformers has loaded a checkpoint without it, this module holds no garbage."""

    __jit_unused_properties__ = (LOADED,)

    def _owned(self) -> Iterable[nn.Module]:
        """The modules that this one initialises, each ahead of those inside it."""
        return self.modules()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _apply_and_initialise(partial(super()._apply, fn, recurse), list(self._owned()) if recurse else [self])
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        before = vars(self).get("_parameters", {}).get(name)
        if before is not None and before.is_meta:
            vars(self)[WAS_META] = True
        super().register_parameter(name, param)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        for module in self._owned():  # Assigned tensors must not pass for empty ones.
            vars(module).pop(WAS_META, None)

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get(LOADED, False)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)[LOADED] = value
        if value:
            self._after_transformers()

    def _after_transformers(self) -> None:
        owned = list(self._owned())
        new = [own for module in owned if WAS_META in vars(module) for own in _tensors(module).values()]
        # A version above 0 shows that the model's own `_init_weights` has filled the tensor.
        _initialise(owned, {own for own in new if not (own.is_meta or getattr(own, LOADED, False) or own._version)})


class AwaitsScaling(Materializing):
    """A module that refuses to train until its ordering's `init_scale` has been applied, or its weights are loaded."""

    awaits_scaling: bool
    _was_scaled = False

    def _after_transformers(self) -> None:
        super()._after_transformers()
        if any([getattr(own, LOADED, False) for own in self.parameters()] or [True]):
            self.awaits_scaling = False
        elif self._was_scaled:  # transformers has drawn the weights anew.
            self.awaits_scaling = True


def watched(module: nn.Module, stands_alone: bool = False) -> Any:
    """Mark what is on the meta device in a new module. One that stands alone has no module of ours to initialise it."""
    for inner in module.modules():
        if any(own.is_meta for own in _tensors(inner).values()):
            vars(inner)[WAS_META] = True
            if stands_alone and not isinstance(module, Materializing):
                vars(module)["_apply"] = partial(_apply_alone, module)
    return module


def _apply_alone(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    apply = partial(type(module)._apply, module, fn, recurse)
    _apply_and_initialise(apply, list(module.modules()) if recurse else [module])
    if not any(own.is_meta for own in _tensors(module, recurse=True).values()):
        del vars(module)["_apply"]
    return module


def _tensors(module: nn.Module, recurse: bool = False) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)])


def _apply_and_initialise(apply: Callable[[], Any], owned: list[nn.Module]) -> None:
    waiting = [(module, name) for module in owned for name, own in _tensors(module).items() if own.is_meta]
    apply()
    _initialise(owned, {own for module, name in waiting if not (own := getattr(module, name)).is_meta})


@torch.no_grad()
def _initialise(owned: list[nn.Module], empty: set[Tensor]) -> None:
    """What no `reset_parameters` fills stays NaN, and then raises an error unless other code fills it."""
    if not empty:
        return
    holders = [module for module in owned if empty.intersection(_tensors(module, recurse=True).values())]
    copies = {own: own.clone() for module in owned for own in _tensors(module).values() if own not in empty}
    for own in empty:
        if own.is_floating_point():
            own.fill_(torch.nan)
    for module in _inner_first(holders):
        vars(module).pop(WAS_META, None)
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for own, values in copies.items():
        own.copy_(values)
    unfilled = set(filter(_has_nan, empty))
    for module in holders:
        is_checked = _check_filled in module._forward_pre_hooks.values()
        if not is_checked and unfilled.intersection(_tensors(module, recurse=True).values()):
            module.register_forward_pre_hook(_check_filled)


def _inner_first(modules: list[nn.Module]) -> list[Any]:
    """The order in which they were built, so that an outer module has the last word, and a seed gives equal weights."""
    ordered: list[nn.Module] = []
    if modules:
        modules[0].apply(ordered.append)
    return [module for module in dict.fromkeys(ordered + modules) if module in modules]


def _has_nan(tensor: Any) -> bool:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return not (local.is_meta or hasattr(local, "fake_mode")) and bool(local.isnan().any())


def _check_filled(module: nn.Module, args: Any) -> None:
    for inner in module.modules():
        for name, own in _tensors(inner).items():
            message = (
                f"{type(inner).__name__}.{name} has had no values since it left the meta device. "
                "Load it, or give the class a reset_parameters() that fills it."
            )
            if torch.compiler.is_compiling():  # A graph cannot branch on values.
                require_in_graph(~own.isnan().any(), message)
            elif _has_nan(own):
                raise RuntimeError(message)
    if not torch.compiler.is_compiling():
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _check_filled]:
            del module._forward_pre_hooks[key]

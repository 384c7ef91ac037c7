"""Gives our parameters their initial values as they leave the meta device, since no other code knows them."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

LOADED = "_is_hf_initialized"
"""transformers sets this on each parameter that it has loaded, and on each module once it has initialised the rest."""


class Materializing(nn.Module):
    """After `to_empty`, or after transformers has loaded a checkpoint without it, this module holds no garbage."""

    def _owned(self) -> Iterable[nn.Module]:
        """The modules that this one initialises, each ahead of those inside it."""
        return self.modules()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        waiting = [module for module in (self._owned() if recurse else [self]) if _meta_flags(module) == {True}]
        super()._apply(fn, recurse)
        for module in reversed(waiting):
            if _meta_flags(module) == {False}:
                _initialise(module, module.parameters(recurse=False))
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        before = vars(self).get("_parameters", {}).get(name)
        if before is not None and before.is_meta and param is not None and not param.is_meta:
            vars(self).setdefault("_materialized", set()).add(name)
        super().register_parameter(name, param)

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get(LOADED, False)

    @_is_hf_initialized.setter
    @torch.no_grad()
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)[LOADED] = value
        new: list[Any] = [self._parameters.get(name) for name in vars(self).pop("_materialized", ())]
        # A version above 0 shows that the model's own `_init_weights` has filled the parameter.
        if empty := {own for own in new if own is not None and not getattr(own, LOADED, False) and not own._version}:
            others = {own for module in self._owned() for own in module.parameters(recurse=False)} - empty
            copies = {own: own.clone() for own in others}
            _initialise(self, empty)
            for own, values in copies.items():
                own.copy_(values)


def _meta_flags(module: nn.Module) -> set[bool]:
    return {parameter.is_meta for parameter in module.parameters(recurse=False)}


@torch.no_grad()
def _initialise(module: Any, empty: Iterable[Tensor]) -> None:
    """What `reset_parameters` does not fill stays NaN, and then raises an error unless other code fills it."""
    for parameter in empty:
        if parameter.is_floating_point():
            parameter.fill_(torch.nan)
    reset = getattr(module, "reset_parameters", None)
    if reset is not None:
        reset()
    fills_all = getattr(reset, "__module__", "").startswith(("blocks.", "torch.nn."))
    if not fills_all and _check_filled not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_check_filled)


def _check_filled(module: nn.Module, args: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for name, parameter in module.named_parameters():
        if not parameter.is_meta and parameter.isnan().any():
            raise RuntimeError(
                f"{type(module).__name__}.{name} has had no values since it left the meta device. "
                "Load it, or give the class a reset_parameters() that fills it."
            )
    for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _check_filled]:
        del module._forward_pre_hooks[key]

"""Our modules get their initial values as they leave the meta device, and transformers is told to leave them alone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

INITIALISED = "_is_hf_initialized"
"""transformers' initialisers skip a module or tensor with this mark. It marks each tensor that it loads."""
EMPTY = "_is_empty"
"""Our mark on a module that has had no values since it was on the meta device."""


class Initialising(nn.Module):
    """The base of our modules. Each calls `reset_parameters` on itself and on the foreign modules inside it."""

    __jit_unused_properties__ = (INITIALISED,)

    def _parts(self) -> list[nn.Module]:
        return list(_foreign_first(self))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = is_on_meta(self, recurse)
        super()._apply(fn, recurse)
        if was_meta != is_on_meta(self, recurse):
            for part in self._parts() if recurse else [self]:
                vars(part)[EMPTY] = not was_meta
                if was_meta:
                    _reset(part)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if vars(self).get(EMPTY):
            vars(self)[EMPTY] = False

    @property
    def _is_hf_initialized(self) -> bool:
        return not vars(self).get(EMPTY)

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        if value:
            self._after_transformers()

    def _after_transformers(self) -> None:
        """Its `from_pretrained` leaves the meta device without `_apply`. What it has not loaded is still empty."""
        for part in [part for part in self._parts() if vars(part).get(EMPTY)]:
            vars(part)[EMPTY], tensors = False, _tensors(part)
            if not all(getattr(tensor, INITIALISED, False) for tensor in tensors):
                loaded = {tensor: tensor.detach().clone() for tensor in tensors if getattr(tensor, INITIALISED, False)}
                _reset(part)
                for tensor, values in loaded.items():
                    tensor.detach().copy_(values)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .legacy.pickles import upgrade

        super().__setstate__(state)
        upgrade(self)


def claim(modules: Iterable[nn.Module]) -> None:
    """Mark new modules as ours to initialise."""
    for module in modules:
        vars(module).update({INITIALISED: True, EMPTY: is_on_meta(module)})


def is_on_meta(module: nn.Module, recurse: bool = True) -> bool:
    return any(tensor.is_meta for tensor in _tensors(module, recurse))


def check_resettable(module: nn.Module, loaded: Iterable[str] = ()) -> None:
    """Refuse a user's module on the meta device if nothing would fill one of its tensors. `loaded` names exceptions."""
    reset: set[Tensor | None] = set()
    for inner in module.modules():
        if getattr(type(inner), "reset_parameters", None) in (
            nn.LayerNorm.reset_parameters,
            nn.RMSNorm.reset_parameters,
        ):
            reset |= {getattr(inner, name, None) for name in ("weight", "bias")}  # A subclass may have added others.
        elif hasattr(inner, "reset_parameters"):
            reset.update(_tensors(inner))
    for name, tensor in *module.named_parameters(), *module.named_buffers():
        if tensor.is_meta and tensor not in reset and name not in loaded:
            raise TypeError(
                f"{type(module).__name__}.{name} is on the meta device, and would leave it without values. "
                "Give the class a reset_parameters() that fills all its parameters and buffers."
            )


def _tensors(module: nn.Module, recurse: bool = True) -> list[Tensor]:
    return [*module.parameters(recurse), *module.buffers(recurse)]


def _foreign_first(module: nn.Module) -> Iterator[nn.Module]:
    """In the order of building, so that an outer module has the last word, and a seed gives the same weights."""
    for child in module.children():
        if not isinstance(child, Initialising):
            yield from _foreign_first(child)
    yield module


@torch.no_grad()
def _reset(module: Any) -> None:
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()

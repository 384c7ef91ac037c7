"""Gives an object more behaviour, while it stays an instance of its class and can still be copied and pickled."""

import functools
import inspect
from types import MethodType
from typing import Any

from torch import nn


def namesake(original: Any, bases: tuple[type, ...], members: dict[str, Any], metaclass: Any = type) -> Any:
    """A subclass with the name of the original, because transformers and FSDP find classes by their names."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return metaclass(original.__name__, bases, names | members)


@functools.cache
def subclass(original: Any, mixin: Any, *role: str) -> Any:
    """`role` tells apart objects of one class that compute different functions."""

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return new_instance, (original, mixin, *role), self.__getstate__()

    members: dict[str, Any] = {"__reduce_ex__": __reduce_ex__, "_made_from": (original, mixin, *role)}
    if "forward" in vars(mixin):  # Callers read the signature, to see which arguments they may pass.

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return mixin.forward(self, *args, **kwargs)

        forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
        members["forward"] = forward
    kind = namesake(original, (mixin, original), members, type(original))
    if "forward" in members:  # torch.compile keeps its graphs and their sizes by code, so each class has its own.
        kind.forward.__code__ = kind.forward.__code__.replace(co_name="_".join([original.__name__, *role, "forward"]))
    return kind


def new_instance(original: type, mixin: type, *role: str) -> Any:  # Pickles call it by this name.
    return object.__new__(subclass(original, mixin, *role))


def own_class(module: object) -> Any:
    """Its class without our mixin."""
    return vars(type(module)).get("_made_from", [type(module)])[0]


def with_mixin_of(module: nn.Module, kind: type) -> Any:
    return kind if own_class(module) is type(module) else subclass(kind, *module._made_from[1:])  # type: ignore[index]


def change_class(module: Any, kind: Any) -> bool:
    """Give the module another class, unless a `forward` on the instance would go on calling that of the old one."""
    if has_another_forward(module):
        return False
    holders = _holding_forward(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(holders, MethodType(kind.forward, module)))
    return True


def has_another_forward(module: nn.Module) -> bool:
    return "forward" in vars(module) and not _holding_forward(module)


def _holding_forward(module: Any) -> list[str]:
    """The attributes that hold the class's own method. Un-patching leaves one, and accelerate's hooks call one."""
    own = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == own]

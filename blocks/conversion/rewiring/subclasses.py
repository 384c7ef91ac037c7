"""Gives an object more behaviour, while it stays an instance of its class and can still be copied and pickled."""

import functools
import inspect
from typing import Any

from torch import nn


@functools.cache
def subclass(original: Any, mixin: type) -> Any:
    """It has the name of the original, because transformers and FSDP find classes by their names."""

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return new_instance, (original, mixin), self.__getstate__()

    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = __reduce_ex__
    if issubclass(mixin, nn.Module):  # Callers read the signature, to see which arguments they may pass.

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return mixin.forward(self, *args, **kwargs)

        forward.__signature__ = inspect.signature(original.forward)  # type: ignore[attr-defined]
        members["forward"] = forward
    return type(original)(original.__name__, (mixin, original), members)


def new_instance(original: type, mixin: type) -> Any:  # Pickles call it by this name.
    return object.__new__(subclass(original, mixin))

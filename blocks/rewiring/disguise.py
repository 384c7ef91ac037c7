"""What the tensors share that we give to a model's own code in the place of its hidden states."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..interop import is_dtensor, local_part
from ..private import tensor_without_memory, without_subclasses

Kind = TypeVar("Kind", bound="Disguised")


class Disguised(Tensor):
    """A tensor whose operations we intercept."""

    stands_in_for: Tensor | None
    """The tensor that it stands for, if it is only a shell or one rank's part."""


def disguised(tensor: Tensor, kind: type[Kind]) -> Kind:
    """A tensor that has a class of its own, like a DTensor or a fake one of torch.export, cannot take another."""
    local = local_part(tensor)
    if torch.compiler.is_dynamo_compiling() or type(local) in (Tensor, torch.nn.Parameter):
        result, inner = local.as_subclass(kind), tensor if is_dtensor(tensor) else None
    else:
        result = tensor_without_memory(_shell(kind), (), dtype=tensor.dtype, device=torch.device("meta"))
        inner = tensor
    result.stands_in_for = inner
    return result


def held(tensor: Disguised) -> Tensor:
    """The plain tensor, with the same history for autograd."""
    with without_subclasses():
        return tensor.view_as(tensor) if tensor.stands_in_for is None else tensor.stands_in_for


def itself(tensor: Disguised) -> Tensor:
    return tensor if tensor.stands_in_for is None else tensor.stands_in_for


@functools.cache
def _shell(kind: type) -> Any:
    def refuse(cls: type, function: Any, *_: Any, **__: Any) -> None:
        raise RuntimeError(
            f"{function} was given the stream of a rewired block directly, which cannot be followed here."
        )

    return type(kind.__name__, (kind,), {"__torch_dispatch__": classmethod(refuse)})


def replaced(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The value with each instance of `kind` in its tuples, lists and dicts replaced."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(item, kind, replace) for item in value])
    if type(value) is dict:
        return {key: replaced(item, kind, replace) for key, item in value.items()}
    return value


def replaced_in_output(output: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """The same for what a model returns, which in transformers is a mapping of its own class."""
    if isinstance(output, Mapping) and type(output) is not dict:
        for key, value in list(output.items()):
            if isinstance(value, (kind, tuple, list)):
                output[key] = replaced(value, kind, replace)  # type: ignore[index]
    return replaced(output, kind, replace)

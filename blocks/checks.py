"""The argument checks of every public function. The CPU operators repeat them, and these word the error."""

import math
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("auto", "fused", "reference")
DTYPES = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.float16})
_MIXES = ({torch.float32, torch.bfloat16}, {torch.float32, torch.float16})


def check_tensors(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
    """Raise unless the tensors fit together."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    shape, dtype, device = x.shape, x.dtype, x.device
    if not shape or shape[-1] == 0:
        raise ValueError(f"x needs a last axis of at least one feature, got shape {tuple(shape)}. Pass [..., D].")
    if dtype not in DTYPES:
        raise TypeError(f"x must be float32, float64, bfloat16 or float16, got {dtype}. Convert it with x.float().")
    mixed, features = False, (shape[-1],)
    for name, tensor, expected in ("sublayer_output", s, shape), ("weight", weight, features), ("bias", bias, features):
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise not_a_tensor(name, tensor)
        if tensor.shape != expected:
            raise ValueError(
                f"{name} must have shape {tuple(expected)} for x of shape {tuple(shape)}, got {tuple(tensor.shape)}. "
                "Nothing is broadcast, and features go on the last axis."
            )
        if tensor.device != device:
            raise ValueError(f"{name} must be on the device of x, {device}, got {tensor.device}. Move it with .to().")
        if tensor.dtype != dtype:
            mixed = True
    if mixed and {tensor.dtype for tensor in (x, s, weight, bias) if tensor is not None} not in _MIXES:
        named = {"x": x, "sublayer_output": s, "weight": weight, "bias": bias}
        found = ", ".join(f"{name} {tensor.dtype}" for name, tensor in named.items() if tensor is not None)
        raise TypeError(f"Tensors must share a dtype or mix float32 with one half type, got {found}. Use .to(dtype).")


def check_memory(**tensors: Tensor | None) -> None:
    """Raise if a tensor's storage was freed or cut short. Most of PyTorch's operations would crash on it."""
    if torch.compiler.is_dynamo_compiling():
        return
    with untraced():
        for name, tensor in tensors.items():
            for stored in _stored_tensors(tensor):
                if (size := stored.untyped_storage().nbytes()) < (needed := _bytes_needed(stored)):
                    raise RuntimeError(f"{name} needs {needed} bytes, but its storage has {size}. Was it freed?")


def _bytes_needed(tensor: Tensor) -> int:
    if tensor.numel() == 0:
        return 0
    last = tensor.storage_offset()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return int(last + 1) * tensor.element_size()


def _stored_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that hold this one's values: torch.func's tensors and subclasses such as DTensor wrap others."""
    if not isinstance(tensor, Tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        return [stored for name in tensor.__tensor_flatten__()[0] for stored in _stored_tensors(getattr(tensor, name))]
    tensor = tensor.values() if tensor.is_nested else torch.func.debug_unwrap(tensor)
    return [tensor] if has_memory(tensor) else []


def has_memory(tensor: Tensor) -> bool:
    """Sparse, batched and fake tensors have none."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    try:
        return tensor.untyped_storage() is not None
    except RuntimeError:
        return False


def untraced() -> AbstractContextManager[Any]:
    """For checks: in `torch.jit.trace` sizes are tensors, and comparing them warns."""
    if torch.jit.is_tracing():
        return warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)
    return nullcontext()


def check_eps(eps: float) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (float, int, Real)):
        raise TypeError(f"eps must be a number, got {eps!r}. The usual value is 1e-5.")
    if not 0 < eps < math.inf:
        raise ValueError(f"eps must be positive and finite, got {eps!r}. The usual value is 1e-5.")
    return float(eps)


def check_finite(name: str, value: Any) -> None:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}.")


def check_probability(name: str, value: Any) -> None:
    check_finite(name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be a probability, got {value!r}.")


def check_flag(name: str, value: object) -> None:
    """Text or a module would count as True, whatever it says."""
    if isinstance(value, str) or callable(value):
        raise TypeError(f"{name} must be True or False, got {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if value.__index__() < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}.")


def not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}. Convert it with torch.as_tensor().")

"""The one place that decides whether a kernel may run.

A kernel writes through pointers that tracers and transforms cannot see, so a case missed here is a wrong answer.
"""

import functools
import importlib
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _are_functorch_transforms_active, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

from ..checks import DTYPES

CPU = torch.device("cpu")
PLAIN = (Tensor, nn.Parameter)
# The Triton kernels have not run on a GPU yet, so CUDA tensors reach them by backend="fused" only.
AUTOMATIC = {"cpu"}
MODULES = {"cpu": "cpu", "cuda": "cuda"}


def obstacle(tensors: tuple[Tensor | None, ...]) -> str | None:
    """Why no kernel may run on these checked tensors now, or None."""
    if reason := _mode_obstacle():
        return reason
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN:
            return f"{type(tensor).__name__} is a tensor subclass"
        try:
            if tensor.is_neg() or (not tensor.data_ptr() and tensor.numel() and not tensor.is_meta):
                return "a tensor's values are not in its memory"
        except RuntimeError:  # Batched gradients and sparse tensors have no pointer.
            return "a tensor has no plain memory"
    return None


def is_usual_call(x: Any, s: Any, weight: Any, bias: Any) -> bool:
    """Whether these are plain contiguous CPU tensors of one dtype and fitting shapes, with no obstacle.

    For one token the checks take longer than the kernel, so this asks each tensor each question once.
    Whatever it refuses takes `check_tensors` and `obstacle`, which can say why.
    """
    if _mode_obstacle() or type(x) is not Tensor:
        return False
    try:
        shape, dtype = x.shape, x.dtype
        if not (dtype in DTYPES and x.is_cpu and x.is_contiguous() and x.data_ptr() and not x.is_neg()):
            return False
        features = (shape[-1],)
        for tensor, expected in (s, shape), (weight, features), (bias, features):
            if tensor is not None and not (
                type(tensor) in PLAIN
                and tensor.shape == expected
                and tensor.dtype is dtype
                and tensor.is_cpu
                and tensor.is_contiguous()
                and tensor.data_ptr()
                and not tensor.is_neg()
            ):
                return False
    except (RuntimeError, IndexError):
        return False
    return features != (0,)


def _mode_obstacle() -> str | None:
    # The compiler fuses the reference with its neighbours, which beats calling the kernel as a registered operator.
    if is_dynamo_compiling():
        return "the model is being compiled"
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if _is_tracing() or _python_dispatch.is_in_torch_dispatch_mode():
        return "operations are being traced or exported"
    return None


def device_obstacle(x: Tensor, automatic: bool) -> str | None:
    """Why no kernel serves this tensor's device, or None."""
    device = x.device.type
    if device not in (AUTOMATIC if automatic else MODULES):
        return f"there is no kernel for {device} tensors"
    if device == "cuda" and x.dtype == torch.float64:
        return "the CUDA kernels take no float64"
    if kernels_for(x.device) is None:
        return f"the compiler of the {device} kernels (Numba or Triton) does not import"
    return None


@functools.cache
def kernels_for(device: torch.device) -> Any:
    """The module with `forward` and `backward` for a device, or None with a warning."""
    try:
        return importlib.import_module(f".{MODULES[device.type]}", __package__)
    except ImportError as error:
        warnings.warn(f"addnorm's {device.type} kernels cannot load: {error}", stacklevel=2)
        return None

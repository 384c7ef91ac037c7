"""The CUDA side of `torch.ops.addnorm`. Each compiled kernel has to pass a check before its first use."""

from typing import Any

import torch
from torch import Tensor

from ...checks import check_memory
from ...private import unwatched
from ..operators import library, registered_on_cuda
from .checking import HAS_TOKENS, check, needs_long_sums
from .launch import Backward, Forward, most_tokens

Key = tuple[Any, ...]
passed: dict[Key, Any] = {}
unchecked: dict[Key, Any] = {}
"""Kernels that were first needed while a graph was captured, and that serve only then."""


def prepare(name: str, arguments: tuple[Any, ...], insist: bool) -> str | None:
    """Compile and check the kernel that this call of the operator needs, or say why there is none."""
    tensors, flags = arguments[:4], arguments[5:]
    tokens, key = tensors[0], _key(name, tensors, flags)
    if tokens.dtype == torch.float64:
        return "the CUDA kernels take no float64"
    if tokens.numel() // tokens.shape[-1] > (most := most_tokens(tokens.shape[-1])):
        return f"the CUDA kernels take at most {most:,} tokens of this width"
    if key in passed:
        return None
    is_capturing = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_capturing and not insist:
        return "the kernel cannot be checked while a graph is captured"
    form = tokens.device, tokens.shape[-1], tuple(None if tensor is None else tensor.dtype for tensor in tensors)
    try:
        with torch.cuda.device_of(tokens), unwatched():
            kernel = Backward(*form, *flags) if name == "backward" else Forward(*form, flags[0], name == "add_norm")
            if not is_capturing:
                check(name, kernel, tensors, flags)
    except Exception as error:
        if not isinstance(error, torch.OutOfMemoryError):  # One faulty kernel casts doubt on them all.
            passed.clear()
        raise
    (unchecked if is_capturing else passed)[key] = kernel
    return None


def _key(name: str, tensors: tuple[Any, ...], flags: tuple[Any, ...]) -> Key:
    """All that a compiled kernel and its check depend on."""
    kinds = [None if tensor is None else (tensor.dtype, tensor.get_device()) for tensor in tensors]
    return name, tensors[0].shape[-1:], flags, needs_long_sums(name, tensors[0]), *kinds


def _run(name: str, tensors: tuple[Any, ...], eps: float, flags: tuple[Any, ...]) -> Any:
    """The results, or None if no kernel is ready. Only valid dtypes are prepared, so one lookup checks them all."""
    first, key = tensors[0], _key(name, tensors, flags)
    kernel = passed.get(key)
    if kernel is None and key in unchecked and torch.cuda.is_current_stream_capturing():
        kernel = unchecked[key]
    if kernel is None or first.numel() > most_tokens(kernel.width) * kernel.width:
        return None
    shape, dense = first.shape, []
    for tensor, has_tokens in zip(tensors, HAS_TOKENS[name], strict=True):
        if tensor is not None:
            if tensor.shape != (shape if has_tokens else (kernel.width,)):
                return None
            is_dense = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
            if not is_dense or tensor.storage_offset() * tensor.itemsize + tensor.nbytes > _stored_bytes(tensor):
                tensor = _dense_copy(tensor)
                if tensor is None:
                    return None
        dense.append(tensor)
    with torch.cuda.device_of(first):
        return kernel(*dense, eps)


def _stored_bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _dense_copy(tensor: Tensor) -> Tensor | None:
    """Contiguous and aligned, as the kernels assume. None if the tensor's memory has been freed."""
    try:
        check_memory(tensor=tensor)
    except RuntimeError:
        return None
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _norm(x: Tensor, s: Any, weight: Any, bias: Any, eps: float, center: bool) -> Tensor | None:
    results = _run("norm", (x, s, weight, bias), eps, (center,))
    return None if results is None else results[0]


def _add_norm(x: Tensor, s: Tensor, weight: Any, bias: Any, eps: float, center: bool) -> Any:
    return _run("add_norm", (x, s, weight, bias), eps, (center,)) or (None, None)


def _backward(z: Tensor, grad_y: Tensor, grad_sum: Any, weight: Any, eps: float, *flags: bool) -> Any:
    return _run("backward", (z, grad_y, grad_sum, weight), eps, flags) or (None, None, None)


library.impl("norm", _norm, "CUDA")
library.impl("add_norm", _add_norm, "CUDA")
library.impl("backward", _backward, "CUDA")
registered_on_cuda.update(HAS_TOKENS)

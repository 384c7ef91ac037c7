"""Puts another library's CUDA kernels in the place of a design's tensor operations, once they have passed a check.

The tensor operations stay the definition. They also serve second derivatives, and whatever a kernel does not suit.
"""

import functools
import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...checks import has_memory
from ..private import is_faking
from ..reference_only import why_reference_only
from .adapter import Adapter, Node
from .checking import check

DEVICE = "cuda"
DTYPES = torch.float32, torch.bfloat16, torch.float16
passed: set[tuple[Any, ...]] = set()
failures: dict[str, str] = {}


def adapted(library: str, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a definition that takes tensors by position and options by keyword. It gains the keyword `backend`.

    Args:
        library: The library's package, and the file here that holds its adapters.
        name: The `Adapter` in that file.
    """

    def decorate(definition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(definition)
        def choose(*tensors: Tensor, backend: str = "reference", **options: Any) -> Any:
            if may_serve(library, backend, *tensors) and (
                adapter := _ready(library, name, definition, tensors, options)
            ):
                return Node.apply(adapter, *tensors)
            return definition(*tensors, **options)

        return choose

    return decorate


def may_serve(library: str, backend: str, *tensors: Tensor) -> bool:
    """Whether the library is there for these tensors. Each of its kernels can still decline."""
    if backend == "reference" or why_reference_only(*tensors) or tensors[0].device.type != DEVICE:
        return False
    if library in failures or not is_installed(library) or is_faking() or not all(map(has_memory, tensors)):
        return False
    return all([own.dtype in DTYPES and own.device == tensors[0].device and own.numel() for own in tensors])


@functools.cache
def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def _ready(
    library: str, name: str, definition: Callable[..., Any], tensors: tuple[Tensor, ...], options: dict[str, Any]
) -> Adapter | None:
    try:
        adapter = getattr(importlib.import_module(f"{__name__}.{library}"), name)(definition, options)
        if not (adapter.is_allowed() and adapter.suits(*tensors)):
            return None
        dtypes = [tensor.dtype for tensor in tensors]
        key = name, tensors[0].device, *dtypes, *adapter.shapes(tensors, tokens=1), *options.values()
        if key not in passed:
            if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():  # The check would wait for the GPU.
                return None
            check(adapter, tensors)
            passed.add(key)
        return adapter
    except torch.OutOfMemoryError:  # No fault of the kernel's, and the caller may try a smaller batch.
        raise
    except Exception as error:  # Another version of the library may raise anything.
        failures[library] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        warnings.warn(f"addnorm uses tensor operations, because {library} failed ({failures[library]}).", stacklevel=1)
        return None

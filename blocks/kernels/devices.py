"""Runs an operator. A device's kernel is compiled on first use, and `fallback.py` stands in where there is none."""

import gc
import importlib
import os
import threading
import warnings
from typing import Any

import torch

from . import fallback, operators
from .operators import registered_on_cpu, registered_on_cuda

PACKAGES = {"cpu": ".cpu", "cuda": ".cuda"}
failures: dict[str, str] = {}
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit half a compilation.
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def attempt(name: str, backend: str, arguments: tuple[Any, ...]) -> Any:
    """The results of the operator of that name, or None if no kernel is ready or the tensors do not suit it."""
    first = arguments[0]
    if name not in (registered_on_cpu if first.is_cpu else registered_on_cuda if first.is_cuda else ()):
        return None
    results = (operators.norm(*arguments), None) if name == "norm" else getattr(operators, name)(*arguments)
    return None if results[0] is None else results


@torch.no_grad()
def run(name: str, backend: str, arguments: tuple[Any, ...]) -> Any:
    """The same for checked arguments, and never None. For "fused", a kernel gives the results or this raises."""
    reason = prepare(name, arguments, insist=backend == "fused")
    if reason is None:
        resolved = tuple(argument.resolve_neg() if torch.is_tensor(argument) else argument for argument in arguments)
        if results := attempt(name, backend, resolved):
            return results
        reason = "its operator could not read the tensors or allocate the results"
    if backend == "fused":
        raise refusal(reason)
    return getattr(fallback, name)(*arguments)


def refusal(reason: str | None) -> ValueError:
    return ValueError(f'backend="fused" cannot run because {reason}. Use backend="auto".')


def prepare(name: str, arguments: tuple[Any, ...], insist: bool = False) -> str | None:
    """Make the kernel for this call ready, or say why there is none. Only here does a failure warn."""
    device = arguments[0].device.type
    if device not in PACKAGES:
        return f"there is no kernel for {device} tensors"
    with _loading:
        if device in failures:
            return failures[device]
        was_collecting = gc.isenabled()
        gc.disable()  # A compiler makes so many objects that Python would search all of PyTorch's again and again.
        try:
            return importlib.import_module(PACKAGES[device], __package__).prepare(name, arguments, insist)
        except torch.OutOfMemoryError:  # No fault of the kernel's, and the caller may try a smaller batch.
            raise
        except Exception as error:  # Another version of a compiler may raise anything.
            cause = " ".join(str(error).split())[:300]
            failures[device] = f"the {device} kernels failed ({type(error).__name__}: {cause})"
            warnings.warn(f"addnorm uses tensor operations, because {failures[device]}.", stacklevel=1)
            return failures[device]
        finally:
            if was_collecting:
                gc.enable()

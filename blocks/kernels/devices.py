"""Gets a device's kernel ready and runs it, with the portable passes behind it."""

import contextlib
import gc
import importlib.util
import os
import shutil
import sysconfig
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from . import operators, portable

PACKAGES = {"cpu": ".cpu", "cuda": ".cuda"}
NO_FLOAT64 = "the CUDA kernels take no float64"
failures: dict[str, str] = {}
_loading = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit half a compilation.
    os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


@torch.no_grad()
def run(name: str, backend: str, *arguments: Any) -> Any:
    """The results of the operator of that name, on checked arguments. For "fused", a kernel gives them or it raises."""
    reason = prepare(name, arguments, insist=backend == "fused")
    if reason is None:
        resolved = [argument.resolve_neg() if torch.is_tensor(argument) else argument for argument in arguments]
        results = getattr(operators, name)(*resolved)
        if (results if name == "norm" else results[0]) is not None:
            return results
        reason = "its operator could not read the tensors or allocate the results"
    if backend == "fused":
        raise refusal(reason)
    return getattr(portable, name)(*arguments)


def refusal(reason: str | None) -> ValueError:
    return ValueError(f'backend="fused" cannot run because {reason}. Use backend="auto".')


def missing_kernel(weight: torch.Tensor) -> str | None:
    """Why a norm with this weight would run in tensor operations, as far as is known without compiling anything."""
    device = weight.device.type
    if device not in PACKAGES:
        return f"there is no kernel for {device} tensors"
    if device == "cuda" and device not in failures:
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):  # Where Triton looks.
            return "Triton needs a C compiler, and neither gcc nor clang is on the PATH"
        if not (_python_headers() / "Python.h").exists():
            return "Triton needs Python.h, which comes with a package such as python3-dev"
        return NO_FLOAT64 if weight.dtype == torch.float64 else None
    return failures.get(device)


def _python_headers() -> Path:
    """Where Triton looks for them. It too passes over Debian's own scheme."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_paths(scheme)["include"])


def prepare(name: str, arguments: tuple[Any, ...], insist: bool) -> str | None:
    """Make the kernel for this call ready, or say why there is none."""
    device = arguments[0].device.type
    if device not in PACKAGES:
        return f"there is no kernel for {device} tensors"
    with _loading, _without_collecting_garbage():
        if device not in failures:
            try:
                return importlib.import_module(PACKAGES[device], __package__).prepare(name, arguments, insist)
            except torch.OutOfMemoryError:  # No fault of the kernel's, and the caller may try a smaller batch.
                raise
            except Exception as error:  # Another version of a compiler may raise anything.
                cause = " ".join(str(error).split())[:300]
                failures[device] = f"the {device} kernels failed ({type(error).__name__}: {cause})"
                warnings.warn(f"addnorm uses tensor operations, because {failures[device]}.", stacklevel=1)
    return failures[device]


@contextlib.contextmanager
def _without_collecting_garbage() -> Iterator[None]:
    """A compiler makes so many objects that Python would search all of PyTorch's for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

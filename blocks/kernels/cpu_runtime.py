"""What the CPU kernels need from the system: a compiler with a cache, PyTorch's threads, and huge pages."""

import ctypes
import functools
import hashlib
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.registry import cpu_target

Launch = Callable[[bytes], None]


@functools.cache
def compiled(build: Callable[..., Any], *dtypes: torch.dtype | None) -> Any:
    """A kernel of `cpu_passes` for these dtypes, as a C function of (begin, end, args)."""
    names = [str(dtype or dtypes[0]).replace("torch.", "" if dtype else "no_") for dtype in dtypes]
    kernel = build(*names)
    # Numba numbers the cache files of one name without a lock, so processes that compile different kernels could
    # swap them. It also watches only the kernel's own source file. A name of its own for each kernel solves both.
    kernel.__qualname__ = "_".join([build.__name__, *names, _fingerprint()])
    signature = numba.void(numba.int64, numba.int64, numba.types.CPointer(numba.int64))
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
    except (RuntimeError, OSError):  # No folder can be written to.
        return numba.cfunc(signature, error_model="numpy")(kernel)


def launcher(kernel: Any, count: int, grain: int) -> Launch:
    """`launch(args)` runs the kernel over range(count), with `grain` or more for each thread."""
    parallel_for, whole = _find_parallel_for(), (ctypes.c_int64(0), ctypes.c_int64(count))
    if count <= max(grain, 1) or parallel_for is None:
        alone: Any = ctypes.CFUNCTYPE(None)(kernel.address)
        alone.argtypes = None  # The arguments are converted already.
        return functools.partial(alone, *whole)
    arguments = *whole, ctypes.c_int64(max(grain, 1)), ctypes.c_void_p(kernel.address)

    def launch(args: bytes) -> None:
        if parallel_for(*arguments, args):
            raise RuntimeError("PyTorch could not run the Add & Norm kernel on its threads.")

    return launch


@functools.cache
def _fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    processor = repr(cpu_target.target_context.codegen().magic_tuple())
    return hashlib.sha256(sources + processor.encode()).hexdigest()[:12]


@functools.cache
def _find_parallel_for() -> Any:
    """PyTorch's own thread pool, from its stable C interface. Numba's would break forked DataLoader workers."""
    for name in "libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll":
        try:
            return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
        except (OSError, AttributeError):
            continue
    return None


def empty_on_huge_pages(like: torch.Tensor) -> torch.Tensor:
    """Faulting in a large fresh output 4 KB at a time takes longer than computing it."""
    tensor = torch.empty_like(like)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        _libc().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

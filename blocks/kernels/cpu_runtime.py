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

ZERO, ONE = ctypes.c_int64(0), ctypes.c_int64(1)
Launch = Callable[[int, int, bytes], None]


@functools.cache
def compiled(build: Callable[..., Any], *dtypes: torch.dtype | None) -> Launch:
    """`launch(count, grain, args)` for a kernel of `cpu_passes`: it covers range(count), `grain` or more a thread."""
    names = [str(dtype).removeprefix("torch.") if dtype else "" for dtype in dtypes]
    kernel = build(*names)
    # Numba numbers the cache files of one name without a lock, so processes that compile different kernels could
    # swap them. It also watches only the kernel's own source file. A name of its own for each kernel solves both.
    kernel.__qualname__ = "_".join([build.__name__, *names, _fingerprint()])
    signature = numba.void(numba.int64, numba.int64, numba.types.CPointer(numba.int64))
    try:
        function = numba.cfunc(signature, cache=True, error_model="numpy")(kernel)
    except (RuntimeError, OSError):  # No folder can be written to.
        function = numba.cfunc(signature, error_model="numpy")(kernel)
    alone: Any = ctypes.CFUNCTYPE(None)(function.address)
    alone.argtypes = None  # Converting the arguments here is quicker than having ctypes do it.
    parallel_for = _find_parallel_for()

    def launch(count: int, grain: int, args: bytes) -> None:
        if count <= grain or parallel_for is None:
            alone(ZERO, ONE if count == 1 else ctypes.c_int64(count), args)
        elif parallel_for(0, count, grain, function.address, args):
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
            function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
        except (OSError, AttributeError):
            continue
        function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p, ctypes.c_char_p]
        return function
    return None


def request_huge_pages(tensor: torch.Tensor) -> None:
    """Faulting in a large fresh output 4 KB at a time takes longer than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        length = ctypes.c_size_t(tensor.nbytes - mmap.PAGESIZE)
        _libc().madvise(ctypes.c_void_p(start), length, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)

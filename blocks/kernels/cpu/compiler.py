"""Compiles Python functions to C functions, through a cache on disk that is checked before it is trusted."""

import ctypes
import functools
import hashlib
import logging
import sys
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
import numba

from .pipeline import c_function, cache_folder, processor


def compiled(function: Callable[..., None], name: str, *argument_types: Any) -> int:
    """The address of a C function that is never freed, because PyTorch may call it until the process ends."""
    # Numba numbers the cache files of one name without a lock, so processes that compile different kernels could
    # swap them. It also watches only the function's own source file. A name of its own for each solves both.
    function.__qualname__ = f"{name}_{_fingerprint()}"
    build = functools.partial(c_function, argument_types=argument_types)
    try:
        result = _through_cache(function, functools.partial(build, cache=True))
    except Exception:  # Whatever is wrong with the cache. A fault of the function itself is raised again.
        _say_why_it_waits()
        result = build(function, cache=False)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(result))
    return result.address


@functools.cache
def kernel_address(build: Callable[..., Any], record: Any, *dtypes: str) -> int:
    """The kernel for these dtypes, as `torch_parallel_for` calls it: with a range, and a pointer to its record."""
    arguments = numba.typeof(record(*(field() for field in typing.get_type_hints(record).values())))
    name = "_".join([build.__name__, *dtypes])
    return compiled(build(*dtypes), name, numba.int64, numba.int64, numba.types.CPointer(arguments))


def _through_cache(function: Callable[..., None], build: Callable[..., Any]) -> Any:
    """Numba would run damaged machine code, so a checksum is kept beside its files."""
    folder, pattern = cache_folder(function), f"*.{function.__qualname__}-*.nb?"
    seal = folder / f"{function.__qualname__}.sha256"
    if seal.exists() and seal.read_bytes() == _digest(folder.glob(pattern)).encode():
        return build(function)
    for path in folder.glob(pattern):
        path.unlink(missing_ok=True)
    _say_why_it_waits()
    result = build(function)
    seal.write_text(_digest(folder.glob(pattern)))
    return result


@functools.cache  # Once in a process.
def _say_why_it_waits() -> None:
    message = "addnorm is compiling its CPU kernels. That takes a few seconds, and later runs find them on disk."
    logging.getLogger("blocks").warning(message)


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


@functools.cache
def _fingerprint() -> str:
    here = Path(__file__).parent  # Outside it, the kernels depend only on what the operators declare.
    sources = _digest([*here.rglob("*.py"), *here.parent.glob("*operators.py")])
    parts = sources, processor(), sys.version, numba.__version__, llvmlite.__version__
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]

"""Registers the CPU kernels, which are written in Numba. Each is compiled on its first use."""

import ctypes
import functools
from typing import Any

import llvmlite.binding

from ..operators import library, registered_on_cpu
from . import interface
from .compiler import compiled, kernel_address
from .interface import DTYPES, WORD, WORDS
from .norm import operators, passes
from .steps import launch

_table = (ctypes.c_int64 * operators.SLOTS)()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_table))  # The operators read it until the process ends.
llvmlite.binding.add_symbol(operators.TABLE, ctypes.addressof(_table))
_KERNELS: dict[int, Any] = {
    operators.FORWARD: (passes.forward, passes.Forward),
    operators.BACKWARD: (passes.backward, passes.Backward),
    operators.ADD_UP: (passes.add_up, passes.AddUp),
}
_STEPS = {operator.name: operator for operator in launch.KERNELS}
for _name, _operator in _STEPS.items():
    library.impl(_name, functools.partial(launch.run, _operator), "CPU")


def prepare(name: str, arguments: tuple[Any, ...], insist: bool) -> None:
    """Register the operator, and compile the kernels that this call of it needs."""
    if name in _STEPS:
        launch.prepare(_STEPS[name], arguments[0].dtype)
        return
    codes = tuple(DTYPES.index(None if tensor is None else tensor.dtype) for tensor in arguments[:4])
    if name != "backward":
        _register(operators.forward, "norm", "add_norm")
        _compile(operators.FORWARD, codes)
        return
    _register(operators.backward, "backward")
    (z, _, grad_sum, weight), wants = codes, arguments[-2:]
    dtypes, sum_dtypes = operators.backward_dtypes(z, grad_sum, weight, *wants)
    _compile(operators.BACKWARD, dtypes)
    if any(wants):
        _compile(operators.ADD_UP, sum_dtypes)


@functools.cache
def _compile(kind: int, codes: tuple[int, ...]) -> None:
    build, record = _KERNELS[kind]
    token = str(DTYPES[codes[0]]).removeprefix("torch.")
    names = [str(DTYPES[code]).removeprefix("torch.") if code else f"no_{token}" for code in codes]
    _table[operators.slot(kind, codes)] = kernel_address(build, record, *names)


@functools.cache
def _register(body: Any, *names: str) -> None:
    address = ctypes.c_void_p(compiled(operators.boxed(body), f"operator_{body.__name__}", WORDS, WORD, WORD))
    c_api, registry = interface.library, ctypes.c_void_p()  # Never freed, which would undo the registration.
    failed = c_api.aoti_torch_library_init_impl(b"addnorm", b"CPU", b"addnorm", 0, ctypes.byref(registry))
    if failed or any(c_api.aoti_torch_library_impl(registry, name.encode(), address) for name in names):
        raise RuntimeError("PyTorch did not register the operators")
    registered_on_cpu.update(names)

"""Registers the CPU kernels, which are written in Numba. Each is compiled on its first use."""

import ctypes
import functools
from typing import Any

import llvmlite.binding
from torch import Tensor

from ..operators import registered_on_cpu
from ..step_operators import ROTATE
from . import interface
from .compiler import compiled, kernel_address
from .interface import ABSENT, DTYPES, WORD, WORDS
from .norm import from_output, operators, passes
from .steps import executing, plans

_table = (ctypes.c_int64 * operators.SLOTS)()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_table))  # The operators read it until the process ends.
llvmlite.binding.add_symbol(operators.TABLE, ctypes.addressof(_table))
_KERNELS: dict[int, Any] = {
    operators.FORWARD: (passes.forward, passes.Forward),
    operators.BACKWARD: (passes.backward, passes.Backward),
    operators.FROM_OUTPUT: (from_output.backward_from_output, passes.Backward),
    operators.ADD_UP: (passes.add_up, passes.AddUp),
}
_STEPS = {operator.name: operator for operator in plans.KERNELS}
for _operator in _STEPS.values():
    _most_plans = 8 if _operator in ROTATE else 4096  # A rotary plan holds a table as long as the sequence.
    _operator.plan = functools.lru_cache(_most_plans)(functools.partial(plans.plan, _operator))


def prepare(name: str, arguments: tuple[Any, ...], insist: bool) -> None:
    """Register the operator, and compile the kernels that this call of it needs."""
    if name in _STEPS:
        _register(executing.execute, None, *_STEPS)
        plans.kernels(_STEPS[name], arguments[0].dtype)
        return
    codes = [DTYPES.index(argument.dtype) if isinstance(argument, Tensor) else ABSENT for argument in arguments]
    if name == "norm_and_rstd":
        _register(operators.norm_and_rstd, 4, name)
    if name in ("norm", "add_norm", "norm_and_rstd"):
        _register(operators.forward, 4, "norm", "add_norm")
        _compile(operators.FORWARD, tuple(codes[:4]))
        return
    (token, _, grad_sum, weight, bias), wants = codes[:5], arguments[-2:]
    sums, adding_dtypes = operators.sum_dtypes(token, weight, *wants)
    if name == "backward":
        _register(operators.backward, 4, name)
        _compile(operators.BACKWARD, (token, weight, grad_sum, *sums))
    else:
        _register(operators.backward_from_output, 6, name)
        _compile(operators.FROM_OUTPUT, (token, weight, bias, grad_sum, *sums))
    if any(wants):
        _compile(operators.ADD_UP, adding_dtypes)


@functools.cache
def _compile(kind: int, codes: tuple[int, ...]) -> None:
    build, record = _KERNELS[kind]
    token = str(DTYPES[codes[0]]).removeprefix("torch.")
    names = [str(DTYPES[code]).removeprefix("torch.") if code else f"no_{token}" for code in codes]
    _table[operators.slot(kind, codes)] = kernel_address(build, record, *names)


@functools.cache
def _register(body: Any, tensors: int | None, *names: str) -> None:
    function = interface.boxed(body, tensors)
    address = ctypes.c_void_p(compiled(function, f"operator_{body.__name__}", WORDS, WORD, WORD))
    c_api, registry = interface.library, ctypes.c_void_p()  # Never freed, which would undo the registration.
    failed = c_api.aoti_torch_library_init_impl(b"addnorm", b"CPU", b"addnorm", 0, ctypes.byref(registry))
    if failed or any(c_api.aoti_torch_library_impl(registry, name.encode(), address) for name in names):
        raise RuntimeError("PyTorch did not register the operators")
    registered_on_cpu.update(names)

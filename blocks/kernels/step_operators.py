"""The designs' operators in `torch.ops.addnorm`, for the CPU. Like the norm's, they are private and record no gradient.

A tensor's name gives its shape and dtype. That checks the inputs and allocates the results, real or fake.
"""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from ..checks import DTYPES
from .operators import library

Form = tuple[tuple[int, ...], torch.dtype]


class Signature(NamedTuple):
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    options: tuple[str, ...] = ()


_READ = Signature(("streams", "z", "bias", "scale"), ("read", "mixed", "post"))
_READ_BACKWARD = Signature(
    (*_READ.inputs, "grad_read", "grad_mixed", "grad_post"), ("grad_streams", "grad_z", "grad_bias", "grad_scale")
)
SIGNATURES = {
    "hc_read": _READ,
    "hc_read_backward": _READ_BACKWARD,
    "mhc_read": _READ._replace(options=("eps", "floor", "rounds")),
    "mhc_read_backward": _READ_BACKWARD._replace(options=("eps", "floor", "rounds")),
    "write": Signature(("mixed", "post", "branch"), ("streams",)),
    "write_backward": Signature(("grad_streams", "post", "branch"), ("grad_post", "grad_branch")),
    "attend": Signature(("rows", "query"), ("read",), ("group", "eps")),
    "attend_backward": Signature(
        ("rows", "query", "grad_read", "grad_carried"), ("grad_rows", "grad_query"), ("group", "eps")
    ),
}


class Sizes(NamedTuple):
    tokens: tuple[int, ...]
    entries: int
    """How many streams or rows a token has."""
    width: int
    scales: int
    dtype: torch.dtype

    @property
    def number(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def of(self, name: str) -> Form:
        tokens, n, width = self.tokens, self.entries, self.width
        streams, rows, token = (*tokens, n, width), (n, *tokens, width), (*tokens, width)
        stored = {"streams": streams, "mixed": streams, "rows": rows, "carried": rows, "read": token, "branch": token}
        numbers = {"z": (*tokens, n * (n + 2)), "post": (*tokens, n)}
        numbers |= {"bias": (n * (n + 2),), "scale": (self.scales,), "query": (width,)}
        name = name.removeprefix("grad_")
        return (stored[name], self.dtype) if name in stored else (numbers[name], self.number)


def checked_sizes(name: str, forms: tuple[Form, ...], options: tuple[Any, ...]) -> Sizes:
    names, (shape, dtype) = SIGNATURES[name].inputs, forms[0]
    if len(shape) < 2 or dtype not in DTYPES:
        raise TypeError(f"The state must be floating-point, with two axes or more, got {dtype} and {tuple(shape)}.")
    *leading, width = shape
    entries = leading.pop(0 if names[0] == "rows" else -1)
    if entries < 1 or width < 1 or any(option <= 0 for option in options):
        raise ValueError(f"{name} needs positive sizes and options, got {tuple(shape)} and {options}.")
    sizes = Sizes(tuple(leading), entries, width, 3 if name.startswith("mhc") else 2, dtype)
    for own, (shape, dtype) in zip(names, forms, strict=True):
        if (found := (tuple(shape), dtype)) != sizes.of(own):
            raise ValueError(f"For a state of {tuple(forms[0][0])}, {own} must be {sizes.of(own)}, got {found}.")
    return sizes


@functools.cache
def _launcher() -> Any:
    return importlib.import_module(".cpu.step_launch", __package__)  # It loads Numba.


def _define(name: str, signature: Signature) -> Any:
    inputs, results = len(signature.inputs), len(signature.results)

    def on_cpu(*arguments: Any) -> Any:
        found = _launcher().run(name, arguments[:inputs], arguments[inputs:])
        return tuple(found[:results]) if results > 1 else found[0]

    def fake(*arguments: Any) -> Any:
        forms = tuple((tensor.shape, tensor.dtype) for tensor in arguments[:inputs])
        sizes = checked_sizes(name, forms, arguments[inputs:])
        found = [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in map(sizes.of, signature.results)]
        return tuple(found) if results > 1 else found[0]

    typed = [f"Tensor {own}" for own in signature.inputs]
    typed += [f"{'int' if own in ('rounds', 'group') else 'float'} {own}" for own in signature.options]
    library.define(f"{name}({', '.join(typed)}) -> ({', '.join(['Tensor'] * results)})")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, on_cpu, "CPU")
    torch.library.register_fake(f"addnorm::{name}", fake, lib=library)
    return getattr(torch.ops.addnorm, name).op


OPERATORS = {name: _define(name, signature) for name, signature in SIGNATURES.items()}

"""The designs' operators in `torch.ops.addnorm`, for the CPU. Like the norm's, they are private and record no gradient.

A tensor's name gives its shape and dtype. That checks the inputs and allocates the results, real or fake.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import DTYPES, check_memory
from .operators import library


class Signature(NamedTuple):
    inputs: tuple[str, ...]
    results: tuple[str, ...]
    options: tuple[str, ...] = ()


SIGNATURES = {
    "mix": Signature(("streams", "pre", "matrix"), ("read", "mixed")),
    "mix_backward": Signature(
        ("streams", "pre", "matrix", "grad_read", "grad_mixed"), ("grad_streams", "grad_pre", "grad_matrix")
    ),
    "write": Signature(("mixed", "post", "branch"), ("streams",)),
    "write_backward": Signature(("grad_streams", "post", "branch"), ("grad_post", "grad_branch")),
    "sinkhorn": Signature(("logits",), ("matrix",), ("rounds", "eps")),
    "sinkhorn_backward": Signature(("logits", "grad_matrix"), ("grad_logits",), ("rounds", "eps")),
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
    dtype: torch.dtype

    def of(self, name: str) -> tuple[tuple[int, ...], torch.dtype]:
        tokens, n, width, dtype = self
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        match name.removeprefix("grad_"):
            case "streams" | "mixed":
                return (*tokens, n, width), dtype
            case "rows" | "carried":
                return (n, *tokens, width), dtype
            case "read" | "branch":
                return (*tokens, width), dtype
            case "pre" | "post":
                return (*tokens, n), wide
            case "matrix" | "logits":
                return (*tokens, n, n), wide
        return (width,), wide


def checked_sizes(name: str, arguments: tuple[Any, ...]) -> Sizes:
    names, first = SIGNATURES[name].inputs, arguments[0]
    if first.dim() < 2 or first.dtype not in DTYPES:
        raise TypeError(f"{names[0]} must be floating-point, with two axes or more, got {first.dtype} {first.shape}.")
    *leading, width = first.shape
    entries = leading.pop(0 if names[0] == "rows" else -1)
    sizes = Sizes(tuple(leading), entries, width, first.dtype)
    if entries < 1 or width < 1 or any(option <= 0 for option in arguments[len(names) :]):
        raise ValueError(
            f"{name} needs positive sizes and options, got {tuple(first.shape)} {arguments[len(names) :]}."
        )
    for own, tensor in zip(names, arguments, strict=False):
        if (tensor.shape, tensor.dtype) != (expected := sizes.of(own)):
            raise ValueError(f"{own} must have the shape and dtype {expected}, got {tensor.shape} {tensor.dtype}.")
    return sizes


def _allocate(name: str, sizes: Sizes, like: Tensor) -> list[Tensor]:
    return [like.new_empty(shape, dtype=dtype) for shape, dtype in map(sizes.of, SIGNATURES[name].results)]


def _fake(name: str, *arguments: Any) -> Any:
    results = _allocate(name, checked_sizes(name, arguments), arguments[0])
    return tuple(results) if len(results) > 1 else results[0]


def _on_cpu(name: str, *arguments: Any) -> Any:
    from .cpu import step_launch

    signature, sizes = SIGNATURES[name], checked_sizes(name, arguments)
    inputs = dict(zip(signature.inputs, arguments, strict=False))
    check_memory(**inputs)
    results = _allocate(name, sizes, arguments[0])
    tensors = {own: tensor.contiguous() for own, tensor in inputs.items()}
    tensors.update(zip(signature.results, results, strict=True))
    step_launch.run(name, sizes, tensors, dict(zip(signature.options, arguments[len(inputs) :], strict=True)))
    return tuple(results) if len(results) > 1 else results[0]


def _define(name: str, signature: Signature) -> Any:
    arguments = [f"Tensor {own}" for own in signature.inputs]
    arguments += [f"{'float' if own == 'eps' else 'int'} {own}" for own in signature.options]
    library.define(f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * len(signature.results))})")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, functools.partial(_on_cpu, name), "CPU")
    torch.library.register_fake(f"addnorm::{name}", functools.partial(_fake, name), lib=library)
    return getattr(torch.ops.addnorm, name).op


OPERATORS = {name: _define(name, signature) for name, signature in SIGNATURES.items()}

"""The private operators of the designs and of rotary positions. Like the norm's, they record no gradient.

Each step has one record here. A tensor's name in it gives the tensor's shape and dtype, which checks the inputs and
allocates the results, real or fake. A device registers its kernels when it is first used.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import DTYPES
from .operators import library

Form = tuple[tuple[int, ...], torch.dtype]


class Sizes(NamedTuple):
    tokens: tuple[int, ...]
    entries: int
    """How many streams, rows or heads a token has."""
    width: int
    scales: int
    dtype: torch.dtype
    options: dict[str, Any]

    @property
    def number(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def of(self, name: str) -> Form:
        tokens, n, width = self.tokens, self.entries, self.width
        streams, rows, token = (*tokens, n, width), (n, *tokens, width), (*tokens, width)
        stored = {"streams": streams, "mixed": streams, "rows": rows, "carried": rows, "read": token, "branch": token}
        stored |= {"units": streams, "logits": streams}
        if "heads" in self.options:
            heads, kv_heads = self.options["heads"], self.options["kv_heads"]
            counts = {"packed": heads + 2 * kv_heads, "queries": heads, "keys": kv_heads, "values": kv_heads}
            stored = {own: (*tokens, count, width) for own, count in counts.items()}
        numbers = {"z": (*tokens, n * (n + 2)), "post": (*tokens, n)}
        numbers |= {"bias": (n * (n + 2),), "scale": (self.scales,), "query": (width,), "gain": (n * width,)}
        name = name.removeprefix("grad_")
        return (stored[name], self.dtype) if name in stored else (numbers[name], self.number)


@dataclass(eq=False)
class Operator:
    """One direction of a step. Creating it defines the operator, and `call` runs it."""

    name: str
    inputs: list[str]
    """The first is the state, or its gradient."""
    results: list[str]
    options: dict[str, str]
    """Each option's type, by its name."""
    entries_axis: int
    """The axis of the state that holds its streams or rows."""
    scales: int
    """The length of the input `scale`."""

    def __post_init__(self) -> None:
        typed = [f"Tensor {name}" for name in self.inputs] + [f"{kind} {name}" for name, kind in self.options.items()]
        library.define(f"{self.name}({', '.join(typed)}) -> ({', '.join(['Tensor'] * len(self.results))})")
        library.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"addnorm::{self.name}", self._fake, lib=library)
        self.call = getattr(torch.ops.addnorm, self.name).op

    def checked_sizes(self, forms: tuple[Form, ...], options: tuple[Any, ...]) -> Sizes:
        state, dtype = forms[0]
        if len(state) < 2 or dtype not in DTYPES:
            raise TypeError(f"The state must be floating-point, with two axes or more, got {dtype} and {tuple(state)}.")
        tokens = list(state)
        entries, width = tokens.pop(self.entries_axis), tokens.pop()
        given = dict(zip(self.options, options, strict=True))
        if entries < 1 or width < 1 or any(option <= 0 for name, option in given.items() if name != "start"):
            raise ValueError(f"{self.name} needs positive sizes and options, got {tuple(state)} and {options}.")
        sizes = Sizes(tuple(tokens), entries, width, self.scales, dtype, given)
        for name, (shape, dtype) in zip(self.inputs, forms, strict=True):
            if (found := (tuple(shape), dtype)) != sizes.of(name):
                raise ValueError(f"For a state of {tuple(state)}, {name} must be {sizes.of(name)}, got {found}.")
        return sizes

    def _fake(self, *arguments: Any) -> Any:
        tensors, options = arguments[: len(self.inputs)], arguments[len(self.inputs) :]
        sizes = self.checked_sizes(tuple((tensor.shape, tensor.dtype) for tensor in tensors), options)
        results = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in map(sizes.of, self.results)]
        return tuple(results) if len(results) > 1 else results[0]


class Step(NamedTuple):
    forward: Operator
    backward: Operator


def _step(name: str, forward: str, backward: str, *, entries_axis: int = -2, scales: int = 0, **options: str) -> Step:
    """`forward` and `backward` name their tensors as "inputs -> results"."""

    def operator(name: str, tensors: str) -> Operator:
        inputs, results = tensors.split("->")
        return Operator(name, inputs.split(), results.split(), options, entries_axis, scales)

    return Step(operator(name, forward), operator(f"{name}_backward", backward))


_READ = (
    "streams z bias scale -> read mixed post",
    "streams z bias scale grad_read grad_mixed grad_post -> grad_streams grad_z grad_bias grad_scale",
)
HC_READ = _step("hc_read", *_READ, scales=2)
MHC_READ = _step("mhc_read", *_READ, scales=3, eps="float", floor="float", rounds="int")
WRITE = _step("write", "mixed post branch -> streams", "grad_streams post branch -> grad_post grad_branch")
ATTEND = _step(
    "attend",
    "rows query -> read",
    "rows query grad_read grad_carried -> grad_rows grad_query",
    entries_axis=0,
    group="int",
    eps="float",
)
GATE = _step("gate", "units logits gain -> read", "units logits gain grad_read -> grad_units grad_logits grad_gain")
ROTATE = _step(
    "rotate",
    "packed -> queries keys values",
    "grad_queries grad_keys grad_values -> grad_packed",
    heads="int",
    kv_heads="int",
    base="float",
    start="int",
)


def rotary_angles(start: int, tokens: int, pairs: int, base: float, dtype: torch.dtype, device: Any) -> Tensor:
    """The angle by which each token turns each pair of features, [tokens, pairs], in float32 or wider."""
    wide: dict[str, Any] = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
    return torch.arange(start, start + tokens, **wide)[:, None] * base ** (-torch.arange(pairs, **wide) / pairs)

"""The private operators of the designs and the sublayers. Like the norm's, they record no gradient.

Each step has one record here. A tensor's name in it gives the tensor's shape and dtype, which checks the inputs and
allocates the results. The CPU registers its kernels when they are first used.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import DTYPES, check_memory
from .operators import library

Form = tuple[tuple[int, ...], torch.dtype]
OPERATORS: list["Operator"] = []


class Sizes(NamedTuple):
    tokens: tuple[int, ...]
    entries: int
    """How many streams, rows or heads a token has."""
    width: int
    scales: int
    dtype: torch.dtype
    options: dict[str, Any]
    mixes: bool = True

    @property
    def coefficients(self) -> int:
        """How many a token has: pre and post for each stream, and the mix."""
        return self.entries * (self.entries + 2 if self.mixes else 2)

    @property
    def number(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def of(self, name: str) -> Form:
        tokens, n, width = self.tokens, self.entries, self.width
        streams, rows, token = (*tokens, n, width), (n, *tokens, width), (*tokens, width)
        stored = {"streams": streams, "mixed": streams, "rows": rows, "carried": rows, "read": token, "branch": token}
        stored |= {"units": streams, "logits": streams, "halves": token, "product": (*tokens, width // 2)}
        if "heads" in self.options:
            heads, kv_heads = self.options["heads"], self.options["kv_heads"]
            counts = {"packed": heads + 2 * kv_heads, "queries": heads, "keys": kv_heads, "values": kv_heads}
            stored = {own: (*tokens, count, width) for own, count in counts.items()}
        numbers = {"z": (*tokens, self.coefficients), "post": (*tokens, n)}
        numbers |= {"bias": (self.coefficients,), "scale": (self.scales,), "query": (width,), "gain": (n * width,)}
        name = name.removeprefix("grad_")
        return (stored[name], self.dtype) if name in stored else (numbers[name], self.number)


class Plan(NamedTuple):
    words: Tensor
    table: Tensor | None
    """Keeps alive the memory that the words point to."""


@dataclass(eq=False)
class Operator:
    """One direction of a step. Creating it defines the operator, and `call` runs it."""

    name: str
    inputs: list[str]
    """The first is the state, or its gradient."""
    results: list[str]
    options: list[str]
    entries_axis: int | None
    """The axis of the state that holds its streams, rows or heads, if it has one."""
    scales: int
    """The length of the input `scale`."""
    mixes: bool
    """Whether `z` and `bias` have entries for a mix."""
    plan: Callable[..., Plan] = field(init=False)
    """Gives the plan for a first input's shape and dtype, and the options. The CPU's package sets it."""

    def __post_init__(self) -> None:
        tensors = ", ".join(f"Tensor {name}" for name in (*self.inputs, "plan"))
        library.define(f"{self.name}({tensors}) -> ({', '.join(['Tensor'] * len(self.results))})")
        library.impl(self.name, torch.library.fallthrough_kernel, "Autograd")
        self._operator = getattr(torch.ops.addnorm, self.name).op
        OPERATORS.append(self)

    def call(self, tensors: tuple[Tensor, ...], options: tuple[Any, ...] = ()) -> Any:
        """The results, or the only one. If the operator's checks of the tensors fail, this words the error."""
        shape, dtype = tensors[0].shape, tensors[0].dtype
        plan = self.plan(shape, dtype, options)
        results = self._operator(*tensors, plan.words)
        if (results[0] if type(results) is tuple else results) is not None:
            return results
        sizes = self.sizes(shape, dtype, options)
        for name, tensor in zip(self.inputs, tensors, strict=True):
            if (found := (tuple(tensor.shape), tensor.dtype)) != sizes.of(name):
                raise ValueError(f"For a state of {tuple(shape)}, {name} must be {sizes.of(name)}, got {found}.")
            check_memory(**{name: tensor})
        raise RuntimeError(f"{self.name} could not allocate its results for a state of {tuple(shape)}.")

    def sizes(self, state: tuple[int, ...], dtype: torch.dtype, options: tuple[Any, ...]) -> Sizes:
        if len(state) < (1 if self.entries_axis is None else 2) or dtype not in DTYPES:
            raise TypeError(f"The state must be floating-point, with two axes or more, got {dtype} and {tuple(state)}.")
        tokens = list(state)
        entries = 1 if self.entries_axis is None else tokens.pop(self.entries_axis)
        width, given = tokens.pop(), dict(zip(self.options, options, strict=True))
        if entries < 1 or width < 1 or any(option <= 0 for name, option in given.items() if name != "start"):
            raise ValueError(f"{self.name} needs positive sizes and options, got {tuple(state)} and {options}.")
        if width % 2 and ("halves" in self.inputs or "heads" in given):
            raise ValueError(f"{self.name} pairs the features, so it needs an even width, got {tuple(state)}.")
        return Sizes(tuple(tokens), entries, width, self.scales, dtype, given, self.mixes)


class Step(NamedTuple):
    forward: Operator
    backward: Operator


def _step(
    name: str,
    forward: str,
    backward: str,
    *,
    options: str = "",
    entries_axis: int | None = -2,
    scales: int = 0,
    mixes: bool = True,
) -> Step:
    """`forward` and `backward` name their tensors as "inputs -> results"."""

    def operator(name: str, tensors: str) -> Operator:
        inputs, results = tensors.split("->")
        return Operator(name, inputs.split(), results.split(), options.split(), entries_axis, scales, mixes)

    return Step(operator(name, forward), operator(f"{name}_backward", backward))


_READ = (
    "streams z bias scale -> read mixed post",
    "streams z bias scale grad_read grad_mixed grad_post -> grad_streams grad_z grad_bias grad_scale",
)
HC_READ = _step("hc_read", *_READ, scales=2)
MHC_READ = _step("mhc_read", *_READ, scales=3, options="eps floor rounds")
IHC_READ = _step("ihc_read", "streams z bias scale -> read post", _READ[1], scales=2, options="eps floor", mixes=False)
WRITE = _step("write", "mixed post branch -> streams", "grad_streams post branch -> grad_post grad_branch")
ATTEND = _step(
    "attend",
    "rows query -> read",
    "rows query grad_read grad_carried -> grad_rows grad_query",
    entries_axis=0,
    options="group eps",
)
GATE = _step("gate", "units logits gain -> read", "units logits gain grad_read -> grad_units grad_logits grad_gain")
SWIGLU = _step("swiglu", "halves -> product", "halves grad_product -> grad_halves", entries_axis=None)
ROTATE = _step(
    "rotate",
    "packed -> queries keys values",
    "grad_queries grad_keys grad_values -> grad_packed",
    options="heads kv_heads base start",
)


def rotary_angles(start: int, tokens: int, pairs: int, base: float, dtype: torch.dtype, device: Any) -> Tensor:
    """The angle by which each token turns each pair of features, [tokens, pairs], in float32 or wider."""
    wide: dict[str, Any] = {"dtype": torch.promote_types(dtype, torch.float32), "device": device}
    return torch.arange(start, start + tokens, **wide)[:, None] * base ** (-torch.arange(pairs, **wide) / pairs)

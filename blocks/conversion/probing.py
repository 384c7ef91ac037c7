"""Runs a norm class on probe inputs, to see which dtype it returns and whether it keeps its input."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..checks import DTYPES
from .habits import Habits


def observe(run: Callable[[Tensor, torch.dtype], Tensor], shape: tuple[int, ...], has_weight: bool) -> Habits:
    """`run(x, dtype)` calls the class with parameters of that dtype. A mix that it refuses gets no entry."""
    habits: Habits = {}
    weights = DTYPES if has_weight else (None,)
    for dtype, weight, autocast in itertools.product(DTYPES, weights, (None, torch.bfloat16, torch.float16)):
        x = torch.ones(shape, dtype=dtype, device="cpu", requires_grad=True)
        with suppress(Exception), _as_on_a_gpu(autocast), _saved_storages() as saved:
            habit = run(x, weight or dtype).dtype, x.untyped_storage().data_ptr() in saved
            if habit != (dtype, True):
                habits[dtype, weight, autocast] = habit
    return habits


@contextmanager
def probing() -> Iterator[None]:
    """Keeps the caller's modes from a probe, and the probe's warnings and random draws from the caller."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def _saved_storages() -> Iterator[set[int]]:
    saved: set[int] = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.add(tensor.untyped_storage().data_ptr()), lambda nothing: nothing
    ):
        yield saved


@contextmanager
def _as_on_a_gpu(autocast: torch.dtype | None) -> Iterator[None]:
    """A model is often converted before it moves to a GPU, so that GPU's autocast is acted out on the CPU."""
    if autocast is None:
        yield
        return
    was_enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)  # Some classes ask.
    try:
        with torch.autocast("cpu", autocast), _Widening():
            yield
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)


class _Widening(TorchFunctionMode):
    """Of the operations that a GPU's autocast runs in float32 and the CPU's does not, those that norms use."""

    def __init__(self) -> None:
        super().__init__()
        self.names = {"layer_norm", "group_norm", "norm", "normalize", "pow", "square", "reciprocal", "rsqrt", "sum"}
        if torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA):  # Not in 2.10.
            self.names.add("rms_norm")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        enabled = torch.is_autocast_enabled("cpu") and torch.is_autocast_enabled("cuda")  # A class may turn either off.
        if enabled and function.__name__.strip("_") in self.names:
            args, kwargs = map(_widened, args), {name: _widened(value) for name, value in kwargs.items()}
        return function(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value

"""The table of formulas that a model's own norm may compute, and the probe that finds which one it does."""

import copy
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import DTYPES
from ..kernels.choice import normalize
from ..norms import flattened, one_plus, unflattened
from ..private import parameters_in
from .habits import Habit, habit_of

EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
USUAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)  # For a class that writes its own into `forward`, as OLMo's does.
TOLERANCE, HALF_TOLERANCE = 1e-5, 0.05


class Unlike(Exception):
    """Why a module that looks like a norm is left alone."""


@dataclass(frozen=True)
class Formula:
    center: bool
    gain: str | None
    """`weight`, `1 + weight` or None."""
    bias: bool
    shape: tuple[int, ...] | None
    """Of the features. None for a class that takes any width."""
    eps: float | None
    eps_name: str | None
    """The attribute that holds eps, if one does. It is read at every call."""
    first_axis_ranks: tuple[int, ...] = ()
    """The ranks of the inputs that have their features on axis 1. Empty if features go last."""
    layout: str | None = None
    """Whether the result is `contiguous`, or ordered in memory as the `input` is. The model may call `view` on it."""
    habits: dict[Any, Habit] = field(default_factory=dict)
    """What the class has answered so far."""

    @property
    def one_token(self) -> tuple[int, ...]:
        """The shape of the smallest input."""
        later_axes = self.first_axis_ranks[0] - 2 if self.first_axis_ranks else 0
        return 1, *(self.shape or (2,)), *[1] * later_axes

    def __call__(self, module: Any, x: Tensor, backend: str, forward: Callable[..., Tensor] | None = None) -> Tensor:
        """Given the class's own `forward`, this follows its habit. Otherwise it returns the dtype of x."""
        weight, bias = module.weight if self.gain else None, module.bias if self.bias else None
        eps = self.eps if self.eps_name is None else getattr(module, self.eps_name)
        habit = (x.dtype, True) if forward is None else habit_of(module, forward, x, weight, self)
        tokens = x.movedim(1, -1) if self.first_axis_ranks else x
        y = normalize_as(habit, self.shape, tokens, weight, bias, eps, self.center, backend, self.gain == "1 + weight")
        y = y.movedim(-1, 1) if self.first_axis_ranks else y
        return y if self.layout is None else _laid_out(y, x, self.layout)


@torch.fx.wrap
def normalize_as(
    habit: Habit, shape: Any, x: Tensor, weight: Any, bias: Any, eps: Any, center: bool, backend: str, plus_one: bool
) -> Tensor:
    """Our norm, with that habit. `plus_one` makes the gain 1 + weight."""
    dtype, keeps_input = habit
    if dtype != x.dtype and (wider := torch.promote_types(dtype, x.dtype)) != x.dtype:
        x = x.to(wider)
    elif torch.is_grad_enabled():
        # We keep x for the backward pass. If the class did not, the model may change x in place.
        needs_copy = not keeps_input if x.requires_grad else weight is not None and weight.requires_grad
        x = x.clone() if needs_copy and x.is_contiguous() else x  # Any other is copied anyway.
    if plus_one:
        weight = one_plus(weight)
    if (weight is not None and weight.dtype != x.dtype) or (bias is not None and bias.dtype != x.dtype):
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = None if weight is None else weight.to(wide), None if bias is None else bias.to(wide)
    if shape is not None:
        x, weight, bias = flattened(shape, x, weight, bias)
    y = normalize(x, None, weight, bias, eps, center, backend, keep_sum=False, memory_efficient=False)[0]
    y = y if shape is None else unflattened(shape, y)
    return y if y.dtype == dtype else y.to(dtype)


@torch.fx.wrap
def _laid_out(y: Tensor, x: Tensor, layout: str) -> Tensor:
    if layout == "contiguous" or x.is_nested or x.is_contiguous():
        return y.contiguous()
    order = x.dim_order()
    return y.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def recognise(module: nn.Module) -> Formula:
    """The formula whose outputs and gradients are the module's, or raises `Unlike`. The module is not touched."""
    _check_structure(module)
    probe = _ProbeCopy(module)
    # The caller's modes must not reach the probe, nor the probe's warnings and random draws the caller.
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        for formula in _candidates(module):
            if ranks := probe.ranks_computing(formula):
                formula = replace(formula, first_axis_ranks=ranks if formula.first_axis_ranks else ())
                probe.check_special_cases(formula, ranks[-1])
                return replace(formula, layout=probe.layout(formula, ranks[-1]))
    raise Unlike(probe.complaint)


def pytorchs_formula(norm: Any) -> Formula:
    """That of an `nn.LayerNorm` or an `nn.RMSNorm`, which need no probe."""
    center = isinstance(norm, nn.LayerNorm)
    return Formula(center, "weight", center, tuple(norm.normalized_shape), norm.eps, "eps")


def _check_structure(module: Any) -> None:
    parameters = dict(module.named_parameters())
    if parameters.keys() - {"weight", "bias"} or next(module.buffers(), None) is not None:
        raise Unlike("it holds other tensors than a weight and a bias")
    if next(module.children(), None) is not None:
        raise Unlike("it holds other modules")
    if any(nn.parameter.is_lazy(tensor) or tensor.dtype not in DTYPES for tensor in parameters.values()):
        raise Unlike("its parameters are not floating-point numbers")
    if any(1 in tensor.shape or not tensor.shape for tensor in parameters.values()):
        raise Unlike("its parameters are broadcast")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise Unlike("it takes more than one input")


def _candidates(module: Any) -> Iterator[Formula]:
    parameters = dict(module.named_parameters())
    declared = getattr(module, "normalized_shape", None)
    shapes = [tensor.shape for tensor in parameters.values()] or [declared]
    shape = tuple(shapes[0]) if isinstance(shapes[0], (tuple, list)) else None
    named = [(getattr(module, name), name) for name in EPS_NAMES if is_usable_eps(module, name)]
    gains = ("weight", "1 + weight") if "weight" in parameters else (None,)
    for (eps, name), ranks, gain, center in itertools.product(
        [*named, *((eps, None) for eps in USUAL_EPS)], ((), (3, 4, 5)), gains, (False, True)
    ):
        yield Formula(center, gain, "bias" in parameters, shape, eps, name, ranks)


def is_usable_eps(module: nn.Module, name: str) -> bool:
    eps = getattr(module, name, math.nan)
    return isinstance(module, nn.RMSNorm) if eps is None else isinstance(eps, (int, float)) and 0 < eps < math.inf


class _ProbeCopy:
    """A copy of a module with random float32 parameters on the CPU."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = copy.copy(module)
        self.generator = torch.Generator().manual_seed(0)
        self.complaint = "it raised an error on every probe"
        self.shapes = {name: tensor.shape for name, tensor in module.named_parameters()}
        for name, value in vars(module).items():
            if isinstance(value, (list, dict, set)):
                vars(self.module)[name] = copy.copy(value)
        vars(self.module).pop("forward", None)  # It is bound to the original.
        self.attributes = self._attributes()

    def _attributes(self) -> dict[str, Any]:
        """What shows whether the class records anything as it runs."""
        attributes = {name: value for name, value in vars(self.module).items() if name != "training"}
        return {name: len(v) if isinstance(v, (list, dict, set)) else id(v) for name, v in attributes.items()}

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def run(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        for name, shape in self.shapes.items():
            parameters_in(self.module)[name] = self.draw(*shape).to(dtype).requires_grad_()
        return self.module.forward(x)

    def tokens(self, formula: Formula, rank: int, size: float) -> Tensor:
        features = formula.shape or (4 * rank + 15,)  # Widths without a common factor, so that groups show.
        others = [count for count in (2, 3, 2, 4, 3, 5, 4) if count not in features][: rank - 1]
        shape = (others[0], *features, *others[1:]) if formula.first_axis_ranks else (*others, *features)
        return (size * (self.draw(*shape) + 0.5)).requires_grad_()

    def ranks_computing(self, formula: Formula) -> tuple[int, ...]:
        """A class with features last has to take every rank, or it may choose its axis by the rank."""
        if formula.first_axis_ranks:
            return tuple(rank for rank in formula.first_axis_ranks if self._computes(formula, rank))
        return (2, 3, 4) if all(self._computes(formula, rank) for rank in (2, 3, 4)) else ()

    def _computes(self, formula: Formula, rank: int) -> bool:
        for self.module.training, size in (True, _near_eps(formula)), (False, 1.0), (False, 1e6):
            x = self.tokens(formula, rank, size)
            try:
                theirs = self.run(x)
                self.complaint = "it computes none of the known formulas"
                ours = formula(self.module, x, "reference")
                inputs, upstream = (x, *self.module.parameters()), self.draw(*x.shape)
                found, expected = ((y, *torch.autograd.grad(y, inputs, upstream)) for y in (theirs, ours))
            except Exception:  # Foreign code may raise anything.
                return False
            if not all(_agree(one, other, TOLERANCE) for one, other in zip(found, expected, strict=True)):
                return False
        return True

    def check_special_cases(self, formula: Formula, rank: int) -> None:
        """For a class that computes the formula on ordinary float32 tokens."""
        if self._attributes() != self.attributes:
            raise Unlike("its forward pass changes its attributes")
        with suppress(RuntimeError, ValueError, AssertionError):  # It may refuse these inputs.
            x = self.tokens(formula, rank, _near_eps(formula)).bfloat16()
            if not _agree(self.run(x, torch.bfloat16), formula(self.module, x, "reference"), HALF_TOLERANCE):
                raise Unlike("it computes something else in half types")
            if not self.run(self.tokens(formula, rank, math.nan)).isnan().any():
                raise Unlike("it hides NaN")

    def layout(self, formula: Formula, rank: int) -> str | None:
        """None if ours is the same as it comes."""
        x = self.tokens(formula, rank, 1.0)
        inputs = x, x.transpose(0, 1).contiguous().transpose(0, 1)
        with suppress(RuntimeError):  # It may take only contiguous tensors.
            for layout in None, "input", "contiguous":
                laid_out = replace(formula, layout=layout)
                if all(self.run(x).stride() == laid_out(self.module, x, "reference").stride() for x in inputs):
                    return layout
        return "contiguous" if self.run(x).is_contiguous() else None


def _near_eps(formula: Formula) -> float:
    """Tokens of this size show what eps is, and where it sits."""
    return (formula.eps or torch.finfo(torch.float32).eps) ** 0.5


def _agree(theirs: Tensor, ours: Tensor, tolerance: float) -> bool:
    return theirs.shape == ours.shape and bool((theirs - ours).abs().max() <= tolerance * ours.abs().max())

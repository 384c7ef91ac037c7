"""Swaps the norms of an existing model for ours."""

import copy
import inspect
import logging
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import reference
from .checks import DTYPES
from .norms import LayerNorm, RMSNorm, ZeroCenteredNorm

log = logging.getLogger("blocks")
Model = TypeVar("Model", bound=nn.Module)
EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
RESULT_DTYPES: dict[str, Callable[[torch.dtype, torch.dtype], torch.dtype]] = {
    "input": lambda x, weight: x,
    "weight": lambda x, weight: weight,  # T5
    "promoted": torch.promote_types,  # Llama
}


class RecastRMSNorm(RMSNorm):
    """Stands in for a class whose result does not have its input's dtype when the weight has another."""

    result_dtype: str

    def forward(self, x: Tensor) -> Tensor:
        dtype = RESULT_DTYPES[self.result_dtype](x.dtype, self.weight.dtype)
        return super().forward(x.to(torch.promote_types(x.dtype, dtype))).to(dtype)


class _Unlike(Exception):
    """Why a module that looks like a norm is left alone."""


def convert(model: Model) -> Model:
    """Make the model's LayerNorms and RMSNorms ours, in place, and return it.

    Each module changes its class and stays the same object, so its parameters, hooks, sharing and state-dict keys
    remain. A model's own RMSNorm class is recognised by what it computes. Look-alikes are left alone and logged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, got {type(model).__name__}.")
    skipped: dict[tuple[str, str], list[str]] = {}
    for name, module in model.named_modules():
        if _looks_like_a_norm(module):
            try:
                kind, attributes = _replacement(module)
            except _Unlike as reason:
                skipped.setdefault((type(module).__name__, str(reason)), []).append(name or "the model")
            else:
                module.__class__ = kind
                vars(module).update(attributes, backend="auto")
    for (class_name, why), names in skipped.items():
        log.warning("convert left %d %s alone (first: %s): %s.", len(names), class_name, names[0], why)
    return model


def _looks_like_a_norm(module: nn.Module) -> bool:
    if isinstance(module, (LayerNorm, RMSNorm, ZeroCenteredNorm)):
        return False
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
        return True
    if type(module).__module__.startswith("torch.nn.") or next(module.children(), None) is not None:
        return False
    return "norm" in type(module).__name__.lower() or any(hasattr(module, name) for name in EPS_NAMES)


def _replacement(module: Any) -> tuple[type[nn.Module], dict[str, Any]]:
    if "forward" in vars(module):
        raise _Unlike("its forward method has been replaced")
    eps: Any = next((getattr(module, name) for name in EPS_NAMES if hasattr(module, name)), math.nan)
    usable = isinstance(eps, (int, float)) and 0 < eps < math.inf
    if not (usable or (eps is None and type(module) is nn.RMSNorm)):
        raise _Unlike("it has no positive eps")
    if type(module) in (nn.LayerNorm, nn.RMSNorm):
        return LayerNorm if type(module) is nn.LayerNorm else RMSNorm, {}
    if isinstance(module, nn.LayerNorm):
        raise _Unlike("it is a subclass of nn.LayerNorm with behaviour of its own")
    if list(module.state_dict(keep_vars=True)) != ["weight"] or "weight" not in module._parameters:
        raise _Unlike("its state is not one weight")
    if module.weight.dim() != 1 or module.weight.dtype not in DTYPES or next(module.buffers(), None) is not None:
        raise _Unlike("its state is not one floating-point vector")
    if len(inspect.signature(module.forward).parameters) != 1:
        raise _Unlike("it takes more than one input")
    for name in (name for name in dir(type(module)) if not name.startswith("_") and not hasattr(RMSNorm, name)):
        # The model may call a method that the class defines. What a library's decorator attached does not count.
        member = getattr(type(module), name)
        if isinstance(member, property) or getattr(member, "__qualname__", "").endswith(f".{name}"):
            raise _Unlike(f"it has a method of its own, {name}")
    rule = _probe(module, eps)
    attributes = {"normalized_shape": tuple(module.weight.shape), "eps": eps, "elementwise_affine": True}
    return (RMSNorm, attributes) if rule == "input" else (RecastRMSNorm, attributes | {"result_dtype": rule})


def _probe(module: Any, eps: Any) -> str:
    """Check on a copy that the module computes RMSNorm, and return its rule for the result's dtype."""
    width, twin = module.weight.numel(), copy.copy(module)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(*shape, width, generator=generator, dtype=torch.float32, device="cpu")

    def run(x: Tensor, weight: Tensor) -> Tensor:
        twin._parameters = {"weight": weight}
        return twin.forward(x)

    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            # Tokens near sqrt(eps) show where eps sits, and three ranks show which axis is normalized.
            for training, shape, size in (False, (3,), 1.0), (True, (2, 3), eps**0.5), (False, (2, 1, 3), 300.0):
                twin.training = training
                inputs, upstream = (
                    ((size * (draw(*shape) + 0.5)).requires_grad_(), draw().requires_grad_()),
                    draw(*shape),
                )
                results = run(*inputs), reference.rms_norm(*inputs, None, eps)
                found, expected = ((y, *torch.autograd.grad(y, inputs, upstream)) for y in results)
                for theirs, ours in zip(found, expected, strict=True):
                    if theirs.shape != ours.shape or not (theirs - ours).abs().max() <= 1e-5 * ours.abs().max():
                        raise _Unlike("it does not compute weight * x / sqrt(mean(x^2) + eps) over the last axis")
            mixes = [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16)]
            dtypes = [run(draw(3).to(x), draw().to(weight)).dtype for x, weight in mixes]
    except _Unlike:
        raise
    except Exception as error:  # Foreign code may raise anything.
        raise _Unlike(f"it raised {type(error).__name__} on tokens with features last") from error
    for name, rule in RESULT_DTYPES.items():
        if dtypes == [rule(*mix) for mix in mixes]:
            return name
    raise _Unlike("its result's dtype follows neither its input nor its weight")

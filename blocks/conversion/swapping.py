"""Moves the norms of an existing model to our kernels, and back."""

import logging
from collections import Counter
from typing import Any, TypeVar

from torch import nn

from ..checks import BACKENDS, check_choice
from ..design import Design
from ..initialising import EMPTY
from ..norms import FORMULAS, DynamicTanh, LayerNorm, PostNormResidual, PostRMSResidual, RMSNorm
from ..residual import SublayerWrapper
from ..streams import WITH_BACKEND
from ..subclasses import change_class, has_another_forward, own_class, with_mixin_of
from ..transformer.sublayers import SelfAttention, SwiGLU
from .converted import PYTORCHS, Converted, converted_class
from .formulas import EPS_NAMES, Unlike, is_usable_eps, pytorchs_formula, recognise

log = logging.getLogger("blocks")
Model = TypeVar("Model", bound=nn.Module)
Left = dict[tuple[str, str], list[str]]
OURS: dict[type, type] = {nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}
ADDING: dict[type, type] = {PostNormResidual: nn.LayerNorm, PostRMSResidual: nn.RMSNorm}


def convert(model: Model, *, backend: str | None = None) -> Model:
    """Make a model's LayerNorms and RMSNorms run on our kernels, in place, and return the model.

    Each norm stays the same object and an instance of its class, with the same parameters, shapes and result dtype.
    A model's own norm class is recognised by what it computes. Norms that are left alone go to the `blocks` logger.

    Args:
        model: Any `nn.Module`.
        backend: `"auto"`, `"fused"` or `"reference"`. It also applies to the norms, designs and sublayers that are ours
            already. Without it those keep their back end, and newly converted norms get `"auto"`.

    Examples:
        >>> model = blocks.convert(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)))
        >>> isinstance(model[1], blocks.LayerNorm)
        True
    """
    _check_model("convert", model)
    if backend is not None:
        check_choice("backend", backend, BACKENDS)
    taken: list[str] = []
    left: Left = {}
    for name, module in model.named_modules():
        if _looks_like_a_norm(module):
            try:
                _take(module)
                taken.append(type(module).__name__)
            except Unlike as reason:
                left.setdefault((type(module).__name__, str(reason)), []).append(name)
        if backend is not None and _has_a_backend(module):
            setattr(module, vars(module).get("_backend_name", "backend"), backend)
    _summarise("convert", taken, left)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, and turn our own norms into PyTorch's, in place. Return the model.

    Shapes and state-dict keys stay the same. Norms that PyTorch has no class for are left alone, and logged.

    Args:
        model: Any `nn.Module`.

    Examples:
        >>> model = blocks.revert(nn.Sequential(nn.Linear(64, 64), blocks.LayerNorm(64)))
        >>> type(model[1]) is nn.LayerNorm
        True
    """
    _check_model("revert", model)
    wrappers = [module for module in model.modules() if isinstance(module, SublayerWrapper)]
    wrapped = {norm for own in wrappers if own.norm_out is not None for norm in own.norm_out.modules()}
    stream_dtypes = {own.stream_dtype for own in wrappers} - {None}
    taken: list[str] = []
    left: Left = {}
    for name, module in model.named_modules():
        kind = own_class(module)
        original: Any = kind.recipe[0] if isinstance(kind, Converted) and "recipe" in vars(kind) else kind
        original = PYTORCHS.get(original, original)
        if module in wrapped:  # A wrapper can do the addition itself.
            original = ADDING.get(original, original)
        mixes_dtypes = any(stream_dtypes - {parameter.dtype} for parameter in module.parameters(recurse=False))
        if isinstance(module, LayerNorm) and mixes_dtypes:
            left.setdefault((kind.__name__, "PyTorch's would refuse the stream's dtype"), []).append(name)
        elif original is not kind and _restore(module, original):
            taken.append(kind.__name__)
        elif original is not kind:
            left.setdefault((kind.__name__, "its forward method has been replaced"), []).append(name)
        elif _is_ours(module) or isinstance(module, Design):
            left.setdefault((kind.__name__, "no class of PyTorch's does exactly the same"), []).append(name)
    _summarise("revert", taken, left)
    return model


def _restore(module: Any, original: Any) -> bool:
    needed = {name: getattr(module, name) for name in original.__constants__} if original in OURS else {}
    if not change_class(module, with_mixin_of(module, original)):
        return False
    for name in EMPTY, *vars(module).get("_added", ["backend", "memory_efficient", "is_given_the_sum"]):
        vars(module).pop(name, None)
    vars(module).update(needed)
    return True


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, got {type(model).__name__}.")


def _is_ours(module: nn.Module) -> bool:
    return isinstance(module, tuple(FORMULAS)) or isinstance(type(module), Converted)


def is_a_norm(module: nn.Module) -> bool:
    """Whether the module is one of ours, or by its class, name or eps looks like a norm of each token."""
    return _is_ours(module) or (_looks_like_a_norm(module) and all(own.dim() <= 1 for own in module.parameters()))


def _has_a_backend(module: nn.Module) -> bool:
    is_our_norm = _is_ours(module) and not isinstance(module, DynamicTanh)
    return is_our_norm or isinstance(module, (*WITH_BACKEND, SelfAttention, SwiGLU))


def _looks_like_a_norm(module: nn.Module) -> bool:
    if _is_ours(module) or isinstance(module, Design):
        return False
    if isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
        return True
    if type(module).__module__.startswith("torch.nn."):
        return False
    name, children = type(module).__name__.lower(), list(module.children())
    if children:  # An adaptive norm, unless it only wraps one.
        return name.endswith("norm") and not any(_is_ours(child) or _looks_like_a_norm(child) for child in children)
    return "norm" in name or any(hasattr(module, name) for name in EPS_NAMES)


def _take(module: Any) -> None:
    original = own_class(module)
    if has_another_forward(module):
        raise Unlike("its forward method has been replaced")
    if original in OURS and not is_usable_eps(module, "eps"):
        raise Unlike("it has no positive eps")
    formula = pytorchs_formula(module) if original in OURS else recognise(module)
    backend_name = "_addnorm_backend" if hasattr(module, "backend") else "backend"
    added: dict[str, Any] = {backend_name: "auto", "_backend_name": backend_name, "_formula": formula}
    # Nothing else gains a base: initialisers fill an nn norm's weight with ones, and trainers do not decay it.
    is_plain = formula.gain == "weight" and not (formula.center or formula.bias or formula.first_axis_ranks)
    is_rms_norm = is_plain and formula.eps_name is not None and not isinstance(module, nn.LayerNorm)
    if is_rms_norm:
        wanted = {"normalized_shape": formula.shape, "elementwise_affine": True}
        added |= {name: value for name, value in wanted.items() if not hasattr(module, name)}
    alias = formula.eps_name if is_rms_norm and not hasattr(module, "eps") else None
    try:
        kind = converted_class(OURS.get(original, original), is_rms_norm, alias)
    except Exception as error:  # A metaclass or `__init_subclass__` may raise anything.
        raise Unlike("its class cannot be subclassed") from error
    change_class(module, with_mixin_of(module, kind))
    vars(module).update(added, _added=[*added, "_added"])


def _summarise(function: str, taken: list[str], left: Left) -> None:
    counts = ", ".join(f"{count} {name}" for name, count in Counter(taken).items())
    sentences = [f"{function} took {counts or 'no norm'}."]
    for (kind, why), names in left.items():
        sentences.append(f"It left {len(names)} {kind} alone (first: {names[0] or 'the model'}): {why}.")
    log.log(logging.WARNING if left else logging.INFO, " ".join(sentences))

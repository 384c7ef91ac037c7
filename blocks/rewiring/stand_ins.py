"""Gives random values to the weights that could not show a wrong wiring while `rewire` runs the example.

Those are the weights on the meta device, those that are still empty memory, and those that are zero, as the output
projections of a new model may be.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .disguise import Disguised, replaced
from .running import Rewiring

ROWS = 61
"""A matrix repeats after this many rows, so that even a large vocabulary takes no memory."""
CONTAINERS = dict, OrderedDict, list
ABOUT_THE_TENSOR = {"__get__", "__len__", "size", "dim", "numel", "is_floating_point", "element_size"}


class StandIns:
    """For one model, as it is before it is rewired."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.is_meta = model, any(parameter.is_meta for parameter in model.parameters())
        self.unusable = [own for name, own in model.named_parameters() if _is_unusable(own, name.endswith("bias"))]
        self._seeds = WeakIdKeyDictionary()

    def described(self) -> str:
        if self.is_meta:
            return ", with random weights"
        count = len(self.unusable)
        return f", with random values in its {count} weights that are zero or not initialised" if count else ""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.is_meta or self.unusable:  # The model must not keep what it computes from them, such as a cache.
                undo.enter_context(left_as_it_was(self.model))
                torch.clear_autocast_cache()
                undo.callback(torch.clear_autocast_cache)
            for seed, weight in enumerate(self.unusable):
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = _random(weight.shape, weight.dtype, seed).to(weight.device)
            if self.is_meta:
                mode = _OffMeta(self._seeds)
                for rewiring in [own for own in self.model.modules() if isinstance(own, Rewiring)]:
                    undo.enter_context(rewiring.register_forward_pre_hook(mode.initialise))
                    undo.enter_context(rewiring.register_forward_hook(mode.release, always_call=True))
                undo.enter_context(torch.device("cpu"))
                undo.enter_context(mode)
            yield


def _is_unusable(weight: Tensor, may_be_zero: bool) -> bool:
    """Empty memory may hold anything. What is neither tiny, huge nor NaN serves as well as random values do."""
    if weight.is_meta or not weight.is_floating_point() or weight.itemsize < 2 or not weight.numel():
        return False
    return not (0 if may_be_zero else 1e-12) <= weight.detach().abs().max().item() < 1e4


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """Restores each module's attributes, and the items of those that are dicts or lists, such as its buffers."""
    attributes = [vars(module) for module in model.modules()]
    containers: list[Any] = attributes + [
        own for values in attributes for own in values.values() if type(own) in CONTAINERS
    ]
    copies = [copy.copy(container) for container in containers]
    try:
        yield
    finally:
        for container, before in zip(containers, copies, strict=True):
            if isinstance(container, list):
                container[:] = before
            else:
                container.clear()
                container.update(before)


class _OffMeta(TorchFunctionMode):
    """Runs everything on the CPU. A meta tensor has values only for one operation, and the same ones each time."""

    def __init__(self, seeds: WeakIdKeyDictionary) -> None:
        super().__init__()
        self.seeds, self.is_paused, self.initialised = seeds, False, ExitStack()

    def initialise(self, rewiring: nn.Module, args: Any) -> None:
        """Our own modules know their initial values, and have them while their block runs."""
        self.is_paused = True
        self.initialised.enter_context(left_as_it_was(rewiring))
        rewiring.to_empty(device="cpu")
        self.is_paused = False

    def release(self, *_: Any) -> None:
        self.initialised.close()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") in ABOUT_THE_TENSOR:
            answer = function(*args, **kwargs)
            if not isinstance(answer, Tensor):
                return torch.device("cpu") if isinstance(answer, torch.device) else answer
        for kind in types:
            if issubclass(kind, Disguised):  # Its answer runs a wrapper, which needs stand-ins too.
                with self:
                    return kind.__torch_function__(function, types, args, kwargs)
        if function in (F.linear, F.embedding) and len(args) > 1 and args[1].is_meta and args[1].dim() == 2:
            return self._through_few_rows(function, args, kwargs)
        args, kwargs = replaced((args, kwargs), Tensor, self._values)
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    def _through_few_rows(self, function: Any, args: Any, kwargs: Any) -> Tensor:
        x, rows = self._values(args[0]), self._values(args[1], most_rows=ROWS)
        if function is F.embedding:
            return rows[x % ROWS]
        product, bias = (
            F.linear(x, rows.to(x.dtype))[..., torch.arange(len(args[1])) % ROWS],
            kwargs.get("bias", (*args, None)[2]),
        )
        return product if bias is None else product + self._values(bias).to(product.dtype)

    def _values(self, tensor: Tensor, most_rows: int | None = None) -> Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        seed = self.seeds.setdefault(tensor, len(self.seeds))
        if tensor.dim() != 2:
            return _random(tensor.shape, tensor.dtype, seed)
        rows = _random((min(len(tensor), ROWS), tensor.shape[1]), tensor.dtype, seed)
        return rows if most_rows else rows[torch.arange(len(tensor)) % ROWS]


def _random(shape: Any, dtype: torch.dtype, seed: int) -> Tensor:
    """A matrix keeps its input's size. A vector is positive, as a variance must be, and an integer is a valid index."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.full(shape, dtype == torch.bool, dtype=dtype, device="cpu")
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    if len(shape) < 2:
        return values.add_(1).div_(2).to(dtype)
    return values.sub_(0.5).mul_((12 / max(shape[-1], 1)) ** 0.5).to(dtype)

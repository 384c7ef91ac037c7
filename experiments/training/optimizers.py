"""Builds a run's optimizer, and decides which parameters Muon takes."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from blocks import SublayerWrapper
from blocks.layout import End
from blocks.transformer.sublayers import Initialiser

from ..errors import UserError
from .muon import Muon
from .options import Optim
from .packing import Packing, Watch


class Together(torch.optim.Optimizer):
    """Several optimizers as one, so that Lightning steps and saves them as one."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        self.parts = parts
        super().__init__(self._groups(), {})

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self.parts for group in part.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)
        self.param_groups = self._groups()  # Loading has replaced them.


def adamw(parameters: Iterable[Tensor], optim: Optim, of_designs: Collection[Tensor] = ()) -> torch.optim.AdamW:
    """A group's `lr_scale` multiplies the run's learning rate."""
    parameters = list(parameters)
    scaled = set(of_designs) if optim.design_lr_scale != 1 else set()
    groups = _by_decay([own for own in parameters if own not in scaled], optim)
    if scaled:
        own_groups = _by_decay([own for own in parameters if own in scaled], optim)
        groups += [group | {"lr_scale": optim.design_lr_scale} for group in own_groups]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, fused=True)


def _by_decay(parameters: list[Tensor], optim: Optim) -> list[dict[str, Any]]:
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    vectors = [parameter for parameter in parameters if parameter.dim() <= 1]
    return [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0.0}]


def design_parameters(model: nn.Module) -> set[Tensor]:
    """Those of each step's design, and of the design's end."""
    designs: list[Any] = [module.design for module in model.modules() if isinstance(module, SublayerWrapper | End)]
    return {parameter for design in designs if design is not None for parameter in design.parameters()}


def muon_with_adamw(model: nn.Module, optim: Optim, ids: Tensor) -> Together:
    """Muon takes the sublayers' matrices, and AdamW the rest. The model is run on `ids` to find those."""
    matrices = sublayer_matrices(model, ids)
    if not matrices:
        raise UserError("optim.name=muon found no weight that the model multiplies by, besides its head.")
    alike: dict[Packing, list[Tensor]] = {}
    for weight, packing in matrices.items():
        alike.setdefault(packing, []).append(weight)
    groups = [{"params": own} | _as_options(packing) for packing, own in alike.items()]
    others = [own for own in model.parameters() if own not in matrices]
    return Together(Muon(groups, optim.lr, optim.weight_decay), adamw(others, optim, design_parameters(model)))


def _as_options(packing: Packing) -> dict[str, Any]:
    order = [output for part in packing.parts for output in part]
    rows = [len(part) for part in packing.parts]
    return {"rows": rows, "order": None if order == sorted(order) else order, "by_columns": packing.by_columns}


def muon_share(optimizer: Together) -> float:
    """Of the numbers in all parameters that have two axes or more."""
    taken, every = (
        sum(own.numel() for group in part.param_groups for own in group["params"] if own.dim() > 1)
        for part in (optimizer.parts[0], optimizer)
    )
    return taken / every


def sublayer_matrices(model: nn.Module, ids: Tensor) -> dict[Tensor, Packing]:
    """The weights of all linear maps, except the head, what is tied to an embedding, and what a design holds."""
    watch = Watch(model, ids)
    found = watch.packings()
    for module in model.modules():  # Some are hidden in a kernel, and an expert may have got no token.
        if isinstance(module, nn.Linear | nn.MultiheadAttention):
            for name, weight in module.named_parameters(recurse=False):
                if weight.dim() == 2 and ((sizes := _known_sizes(module, name, len(weight))) or weight not in found):
                    found[weight] = Packing.of_sizes(*sizes or [len(weight)])
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    excluded = design_parameters(model) | {watch.head, *(module.weight for module in embeddings)}
    return {weight: found[weight] for weight in model.parameters() if weight in found and weight not in excluded}


def _known_sizes(module: nn.Module, name: str, rows: int) -> tuple[int, ...]:
    if isinstance(ours := getattr(module, "reset_parameters", None), Initialiser):
        return ours.sizes or (rows // len(ours.scales),) * len(ours.scales)
    return (rows // 3,) * 3 if name == "in_proj_weight" else ()

"""Builds a run's optimizer, and decides which parameters Muon takes."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from blocks import Design
from blocks.calls import quietly
from blocks.transformer.sublayers import Initialiser

from ..errors import UserError
from .muon import Muon
from .options import Optim

Rows = tuple[int, ...]
"""How many rows each of the matrices has that one weight packs."""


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


def adamw(parameters: Iterable[Tensor], optim: Optim) -> torch.optim.AdamW:
    parameters = list(parameters)
    matrices = [parameter for parameter in parameters if parameter.dim() > 1]
    vectors = [parameter for parameter in parameters if parameter.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, fused=True)


def muon_with_adamw(model: nn.Module, optim: Optim, ids: Tensor) -> Together:
    """Muon takes the sublayers' matrices, and AdamW the rest. The model is run on `ids` to find its head."""
    matrices = sublayer_matrices(model, ids)
    if not matrices:
        raise UserError("optim.name=muon found no nn.Linear or nn.MultiheadAttention in the model, besides its head.")
    alike: dict[Rows, list[Tensor]] = {}
    for weight, rows in matrices.items():
        alike.setdefault(rows, []).append(weight)
    muon = Muon([{"params": own, "rows": list(rows)} for rows, own in alike.items()], optim.lr, optim.weight_decay)
    return Together(muon, adamw((own for own in model.parameters() if own not in matrices), optim))


def sublayer_matrices(model: nn.Module, ids: Tensor) -> dict[Tensor, Rows]:
    """The weights of all linear maps, except the head, what is tied to an embedding, and what a design holds."""
    others = [module for module in model.modules() if isinstance(module, nn.Embedding | Design)] + _head(model, ids)
    excluded = {parameter for module in others for parameter in module.parameters()}
    matrices: dict[Tensor, Rows] = {}
    for module in filter(_is_linear, model.modules()):
        for name, weight in module.named_parameters(recurse=False):
            if weight.dim() == 2 and weight not in excluded:
                matrices[weight] = _packed_rows(module, name, len(weight))
    return matrices


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.MultiheadAttention) or type(module).__name__ == "Conv1D"  # GPT-2's.


def _packed_rows(module: nn.Module, name: str, rows: int) -> Rows:
    if isinstance(ours := getattr(module, "reset_parameters", None), Initialiser):
        return ours.sizes or (rows // len(ours.scales),) * len(ours.scales)
    return (rows // 3,) * 3 if name == "in_proj_weight" else (rows,)


def _head(model: nn.Module, ids: Tensor) -> list[nn.Module]:
    """The last nn.Linear to run, if it is as wide as the logits. A tied head may be no module."""
    called: list[Any] = []
    with quietly(model), ExitStack() as hooks:
        for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
            hooks.enter_context(linear.register_forward_hook(lambda module, *_: called.append(module)))
        logits = model(ids)
    return [module for module in called[-1:] if module.out_features == logits.shape[-1]]

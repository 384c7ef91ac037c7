"""Muon (Jordan et al., 2024), with each update scaled to the size of AdamW's (arXiv 2502.16982).

It computes what `torch.optim.Muon` does with `adjust_lr_fn="match_rms_adamw"`. That one takes one matrix at a time,
iterates in bfloat16 even on a CPU without it, and cannot split a weight that packs several matrices.
One rate and one weight decay drive both this and the AdamW of the other parameters, so that a pilot tunes one number.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

MOMENTUM, ITERATIONS, ADAMW_RMS = 0.95, 5, 0.2
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tensor cores multiply it from compute capability 8 on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def orthogonalized(matrices: Tensor) -> Tensor:
    """Move the singular values of each matrix in [count, rows, columns] to about 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:  # So that the square products are the smaller ones.
        return orthogonalized(matrices.mT).mT
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    if has_fast_bfloat16(x.device):
        x = x.bfloat16()
    for _ in range(ITERATIONS):
        square = x @ x.mT
        x = x.baddbmm(square.baddbmm(square, square, beta=CUBIC, alpha=QUINTIC), x, beta=LINEAR)
    return x.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """A weight's last two axes pack matrices, and any others count experts.

    A group's `rows` has the number of outputs of each matrix, and its `order` lists those outputs if they are
    interleaved. With `by_columns`, the outputs are the weight's columns.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, weight_decay: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        by_shape: dict[torch.Size, list[tuple[Tensor, Any, Tensor, float]]] = {}
        for group in self.param_groups:
            for weight, rows, direction in self._decayed_with_directions(group):
                by_shape.setdefault(direction.shape, []).append((weight, rows, direction, group["lr"]))
        for shape, alike in by_shape.items():
            updates = orthogonalized(torch.stack([direction for _, _, direction, _ in alike]))
            for (weight, rows, _, rate), update in zip(alike, updates, strict=True):
                weight[rows] = weight[rows].sub_(update, alpha=rate * ADAMW_RMS * math.sqrt(max(shape)))

    def _decayed_with_directions(self, group: dict[str, Any]) -> Iterator[tuple[Tensor, Any, Tensor]]:
        """For each matrix, the weight or expert that holds it, its rows there, and the direction in which it moves."""
        ends, order = list(itertools.accumulate(group["rows"])), group.get("order")
        parts: list[Any] = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        parts = parts if order is None else [order[part] for part in parts]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
            direction = weight.grad.lerp(momentum, MOMENTUM)  # Nesterov's.
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
            experts = [own.view(-1, *own.shape[-2:]) for own in (weight, direction)]
            for own, towards in zip(*(own.mT if group.get("by_columns") else own for own in experts), strict=True):
                yield from ((own, rows, towards[rows]) for rows in parts)

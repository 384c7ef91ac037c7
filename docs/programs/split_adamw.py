"""An optimizer with the two limits of nanochat's, for own_optimizer.py. Nothing here knows of addnorm.

It compiles its update for each shape, and it splits each large parameter over the ranks along the first axis.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, distributed


@torch.compile(fullgraph=True, dynamic=False, backend="eager")
def update(part: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, rate: Tensor) -> None:
    mean.lerp_(gradient, 0.1)
    square.lerp_(gradient.square(), 0.05)
    part.sub_(rate * mean / (square.sqrt() + 1e-8))


class SplitAdamW(torch.optim.Optimizer):
    """It averages the gradients over the ranks itself, so the model needs no DDP."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        rank, ranks, (group,) = distributed.get_rank(), distributed.get_world_size(), self.param_groups
        rate = torch.tensor(group["lr"] * (1 - 0.95**self.steps) ** 0.5 / (1 - 0.9**self.steps))
        for parameter in group["params"]:
            distributed.all_reduce(parameter.grad)
            part, gradient = parameter.detach(), parameter.grad / ranks
            if is_large := parameter.numel() >= 1024:
                if len(parameter) % ranks:
                    raise ValueError(f"{ranks} ranks cannot split a parameter of {tuple(parameter.shape)}.")
                part, gradient = part.chunk(ranks)[rank].clone(), gradient.chunk(ranks)[rank]
            moments = self.state[parameter].setdefault("moments", (torch.zeros_like(part), torch.zeros_like(part)))
            update(part, gradient, *moments, rate)
            if is_large:
                distributed.all_gather(list(parameter.detach().chunk(ranks)), part)

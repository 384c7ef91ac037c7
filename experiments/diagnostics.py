"""The papers' measurements, for any `TransformerStack`. They read the model and change nothing."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocks import TransformerStack


class BlockMonitor:
    """Measures each block during the forward and backward pass made inside `with BlockMonitor(stack) as monitor`.

    `monitor.rows` then holds, for each `block`: the `variance` of its output over a token's features, the
    `angular_distance` from its input to its output (0 to 1), both averaged over tokens, and the `grad_norm` of its
    parameters. Of a design's state it measures the `summary`.
    """

    def __init__(self, stack: TransformerStack) -> None:
        self.blocks = stack.blocks
        self.rows: list[dict[str, float]] = [{"block": index} for index in range(len(stack.blocks))]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """With `stop`, for a loop whose two passes lie in different methods."""
        self._hooks = [block.register_forward_hook(self._measure) for block in self.blocks]

    def stop(self) -> None:
        for hook, block, row in zip(self._hooks, self.blocks, self.rows, strict=True):
            hook.remove()
            gradients = [parameter.grad for parameter in block.parameters() if parameter.grad is not None]
            row["grad_norm"] = nn.utils.get_total_norm(gradients).item() if gradients else math.nan

    @torch.no_grad()
    def _measure(self, block: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, design = inputs[0], block.attention_residual.design
        if design is not None:
            output = design.summary(output)
            x = x if block is self.blocks[0] else design.summary(x)
        before, after = (F.normalize(stream.float(), dim=-1) for stream in (x, output))
        # Equal to arccos of the cosine, which loses small angles.
        angle = 2 * torch.atan2((before - after).norm(dim=-1), (before + after).norm(dim=-1))
        row = self.rows[list(self.blocks).index(block)]
        row["variance"] = (output.float() - output.float().mean(-1, keepdim=True)).square().mean().item()
        row["angular_distance"] = angle.mean().item() / math.pi


def quiet_output(model: nn.Module, compute: Callable[[], Tensor]) -> Tensor:
    """`compute()` without gradients or dropout, leaving every module's mode as it was."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            return compute()
    finally:
        for module in training:
            module.training = True


def output_change(initial: Tensor, current: Tensor) -> float:
    """The root mean square difference between two outputs for one input (DeepNet's model update)."""
    return (current.float() - initial.to(current.device).float()).square().mean().sqrt().item()

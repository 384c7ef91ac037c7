"""Makes further norms of a model's own kind, for the places where it has none."""

import copy
import itertools
from functools import partial

import torch
from torch import nn

from ..private import hooks_after, hooks_before
from .plan import Placed


def first_norm(model: nn.Module, blocks: list[Placed], dim: int) -> nn.Module | None:
    for block in blocks:
        for norm, *_ in (names for step in block.steps for names in step.norms.values()):
            return model.get_submodule(f"{block.name}.{norm}") if isinstance(norm, str) else norm.as_module(dim)
    return None


@torch.no_grad()
def neutral_copy(norm: nn.Module, dim: int) -> nn.Module:
    """A new norm of the same kind. Gains start at 1 in most classes and at 0 in Gemma's, so both are tried."""
    without_hooks = {id(own): type(own)() for own in (hooks_after(norm), hooks_before(norm))}
    neutral = copy.deepcopy(norm, without_hooks).requires_grad_()
    if not (parameters := list(neutral.parameters())):
        return neutral
    trial = copy.deepcopy(neutral).to_empty(device="cpu") if parameters[0].is_meta else neutral
    token = torch.arange(dim, device="cpu").mul(2).sin().to(next(trial.parameters())).view(1, 1, dim)

    def distance_from_the_token(values: tuple[int, ...]) -> float:
        _fill(trial, values)
        return (trial.forward(token) - token).float().norm().item()

    best = min(itertools.product((1, 0), repeat=len(parameters)), key=distance_from_the_token)
    _fill(neutral, best)
    if parameters[0].is_meta:  # This is called when it leaves that device.
        vars(neutral)["reset_parameters"] = partial(_fill, neutral, best)
    return neutral


@torch.no_grad()
def _fill(norm: nn.Module, values: tuple[int, ...]) -> None:
    for parameter, value in zip(norm.parameters(), values, strict=True):
        parameter.fill_(value)

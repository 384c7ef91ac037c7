"""Finds the tokens that go into and come out of anybody's block, and passes them around it."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from blocks import Stack, SublayerWrapper
from blocks.calls import with_first

Blocks = Stack | Iterable[nn.Module]


def listed(blocks: Blocks) -> list[nn.Module]:
    blocks = blocks.blocks if isinstance(blocks, Stack) else blocks
    found = list(blocks) if isinstance(blocks, Iterable) else []
    if not found or not all(isinstance(block, nn.Module) for block in found):
        raise TypeError(
            "Expected a Stack, a TransformerStack or a sequence of blocks, such as model.transformer.h, "
            f"got {type(blocks).__name__}."
        )
    return found


def wrappers_with_designs(block: nn.Module) -> list[Any]:
    if any(isinstance(module, Stack) for module in block.modules()):  # It keeps its state to itself.
        return []
    return [module for module in block.modules() if isinstance(module, SublayerWrapper) and module.design is not None]


def input_of(block: nn.Module, args: Any, kwargs: Any) -> Tensor:
    if args:
        return first_tensor(args)
    name = next(iter(inspect.signature(block.forward).parameters), None)
    return first_tensor(kwargs.get(name, kwargs))


def first_tensor(value: Any) -> Tensor:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)) and value:
        return first_tensor(value[0])
    if not isinstance(value, Tensor):
        raise TypeError(f"A block must take and return its tokens first, as a tensor, got {type(value).__name__}.")
    return value


def skip(block: nn.Module, turns: Iterator[bool], hooks: ExitStack) -> list[bool]:
    """Skips the block in the calls for which `turns` says so. It still runs, for the rest of its results.

    The list will say for each such call whether that was possible.
    """
    inputs: list[Tensor] = []
    skips, wrappers = [], wrappers_with_designs(block)

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        if next(turns):
            inputs.append(input_of(block, args, kwargs).clone())

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        if not inputs:
            return result
        x = inputs.pop()
        fits = x.is_nested or x.shape == first_tensor(result).shape
        skips.append(fits or bool(wrappers))
        return with_first(result, x) if fits else result

    def silence(_: nn.Module, args: Any, kwargs: Any) -> Any:
        """Where a design's state has to change its shape, the sublayers add nothing to it instead."""
        return (args, kwargs | {"gate": torch.zeros(())}) if inputs else None

    hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(block.register_forward_hook(after, prepend=True))  # Ahead of any hook that records the result.
    for wrapper in wrappers:
        hooks.enter_context(wrapper.register_forward_pre_hook(silence, with_kwargs=True))
    return skips

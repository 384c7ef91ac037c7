"""Finds the stacks of blocks in a model, by their names."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from ..conversion.swapping import is_a_norm

LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict


def candidates(model: nn.Module, prefix: str = "") -> list[list[str]]:
    """The outermost lists of modules that could be blocks: each holds a matrix and a norm."""
    return _lists(model, prefix, _could_be_a_block)


def without_norm_modules(model: nn.Module, stacks: list[list[str]]) -> list[list[str]]:
    """The lists beside these stacks whose items could be blocks that call their norms as functions."""
    taken = {inner for stack in stacks for name in stack for inner in model.get_submodule(name).modules()}

    def could_be_one(module: nn.Module) -> bool:
        is_torchs = type(module).__module__.startswith("torch.nn.")
        return not is_torchs and taken.isdisjoint(module.modules()) and _holds_a_matrix(module)

    return _lists(model, "", could_be_one)


def _lists(model: nn.Module, prefix: str, is_a_block: Callable[[nn.Module], bool]) -> list[list[str]]:
    children = [(prefix + name, child) for name, child in model.named_children()]
    if isinstance(model, LISTS):
        blocks = [name for name, child in children if is_a_block(child)]
        if blocks and all(name.rpartition(".")[2].isdigit() or isinstance(model, nn.Sequential) for name in blocks):
            return [blocks]
    return [stack for name, child in children for stack in _lists(child, f"{name}.", is_a_block)]


def inner_lists(model: nn.Module, stack: list[str]) -> list[list[str]]:
    """The innermost lists of blocks inside these modules, as in a model that has stages."""
    inner = [own for name in stack for own in candidates(model.get_submodule(name), f"{name}.")]
    return [innermost for own in inner for innermost in inner_lists(model, own) or [own]]


def with_matrices(model: nn.Module) -> list[str]:
    """Every module inside the model that could add a branch to its input."""
    modules = list(model.named_modules())[1:]
    return [name for name, own in modules if any(own.children()) and _holds_a_matrix(own) and type(own) not in LISTS]


def spelled(model: nn.Module, stacks: list[list[str]]) -> list[Any]:
    """A short value of `layers` that stands for exactly these stacks."""
    paths = [stack[0].rpartition(".")[0] for stack in stacks]
    patterns = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", path) for path in paths))
    for layers in patterns, paths, [[f"{path}.*"] for path in paths]:
        with suppress(TypeError, ValueError):
            if sorted(named(model, layers)) == sorted(stacks):
                return layers
    return stacks


def _could_be_a_block(module: nn.Module) -> bool:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return False
    return any(map(is_a_norm, module.modules())) and _holds_a_matrix(module)


def _holds_a_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def named(model: nn.Module, layers: Any) -> list[list[str]]:
    """The stacks that `layers` stands for. One stack is a list of blocks or its name, and `layers` may list several."""
    names = {module: name for name, module in model.named_modules()}

    def is_a_stack(value: Any) -> bool:
        if type(value) is nn.Sequential and value in names:  # As an item of a list, it may be one block.
            owner = model.get_submodule(names[value].rpartition(".")[0])
            return not isinstance(owner, LISTS) and all(map(_could_be_a_block, value))
        return isinstance(value, (list, tuple, nn.ModuleList))

    def looked_up(value: Any) -> Any:
        try:
            return model.get_submodule(value) if isinstance(value, str) else value
        except AttributeError:
            raise ValueError(f"layers names {value!r}, but the model has no such module.") from None

    def matching(value: Any) -> list[Any]:
        if not (isinstance(value, str) and "*" in value):
            return [value]
        alike = [name for name in names.values() if name.count(".") == value.count(".") and fnmatchcase(name, value)]
        return alike or [value]

    def items(value: Any) -> list[Any]:
        value = [value] if isinstance(value, str) and "*" in value else looked_up(value)
        if isinstance(value, (list, tuple)):
            value = [name for item in value for name in matching(item)]
        if isinstance(value, nn.ModuleDict):
            value = value.values()
        if not isinstance(value, Iterable) or not (listed := [looked_up(item) for item in value]):
            raise TypeError(f"layers must be a list of blocks, such as model.layers, got {type(value).__name__}.")
        return listed

    stacks = [items(item) for item in items(layers)] if all(map(is_a_stack, items(layers))) else [items(layers)]
    for block in (block for stack in stacks for block in stack):
        if not isinstance(block, nn.Module) or not names.get(block):
            raise ValueError(f"layers holds a {type(block).__name__} that is not a module inside the model.")
    return [[names[block] for block in stack] for stack in stacks]

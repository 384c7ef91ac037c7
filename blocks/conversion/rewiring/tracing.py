"""Follows the residual stream through one call of a model, and finds its steps and their norms."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...calls import first_of, with_first
from ..swapping import is_a_norm
from .plan import Plan, Step
from .running import input_name
from .stream import Stream, stream_at, without_streams


class Refusal(ValueError):
    def __init__(self, block: str, reason: str) -> None:
        super().__init__(f"Cannot rewire {block}: {reason}.")


@dataclass(eq=False)
class Version:
    """The place of a traced tensor: a block's input, or the result of a norm or an addition on another version."""

    parent: "Version | None" = None
    norm: str | None = None
    """The norm that made it from its parent. A norm's result without a parent may be a branch."""
    branch_norm: str | None = None
    """For a sum, the norm whose result was added."""
    children: list["Version"] = field(default_factory=list)
    is_read: bool = False
    is_looked_at: bool = False
    watched: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Its tensors, each with a copy, to show a change in place."""

    def stream(self, plain: Tensor) -> Stream:
        self.watched.append((plain, plain.clone()))
        return stream_at(self, plain)

    def was_changed(self) -> bool:
        return not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in self.watched)

    def lineage(self) -> list["Version"]:
        return [self] if self.parent is None else [*self.parent.lineage(), self]

    @property
    def is_a_branch(self) -> bool:
        return self.parent is None and self.norm is not None

    def child(self, plain: Tensor, **origin: Any) -> Stream:
        self.children.append(Version(self, **origin))
        return self.children[-1].stream(plain)

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        total = stream.plain + without_streams(branch)
        if not isinstance(branch, Stream):
            return self.child(total)
        # Both are followed. The stream is the one that comes from the block's input, through fewer norms.
        own, other = sorted([self, branch.place], key=Version._distance)
        is_normalized = other.is_a_branch and not other.is_read
        other.is_read = True
        return own.child(total, branch_norm=other.norm if is_normalized else None)

    def _distance(self) -> tuple[bool, int]:
        lineage = self.lineage()
        return lineage[0].is_a_branch, sum(version.norm is not None for version in lineage)

    def carry(self, plain: Tensor) -> Tensor:
        return plain if self.is_a_branch else self.stream(plain)

    def note(self, reads_values: bool) -> None:
        self.is_read |= reads_values
        self.is_looked_at = True


@dataclass
class Call:
    """One call of a block."""

    start: Version
    tokens: Tensor
    follows: Version | None
    """The result of the block before, if that is this block's input."""
    end: Version | None = None
    output: Tensor | None = None
    changes_in_place: bool = False
    inner_norms: set[str] = field(default_factory=set)
    """The norms that gave a result like the stream, from something else than the stream."""
    result: Version = field(default_factory=Version)
    """What the model gets in the place of `end`, so that its uses after the block are noted apart."""


class Trace:
    """The calls of these blocks while `run()` runs. The model computes what it always does."""

    def __init__(self, model: nn.Module, blocks: list[str], run: Callable[[], Any]) -> None:
        self.calls: dict[str, list[Call]] = {name: [] for name in blocks}
        self.order: list[str] = []
        self._norm_inputs: list[Version | None] = []
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if is_a_norm(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._before_norm, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._after_norm, name)))
                elif not isinstance(module, nn.Identity):
                    hooks.enter_context(module.register_forward_pre_hook(_before_any_module))
            for name in blocks:
                block = model.get_submodule(name)
                hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._leave, name)))
            run()

    def _before_norm(self, norm: nn.Module, args: Any, kwargs: Any) -> Any:
        """A norm with further inputs, such as a gate, counts as part of a sublayer."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            self._norm_inputs.append(None)
            return None
        self._norm_inputs.append(args[0].place if isinstance(args[0], Stream) else Version())
        return without_streams(args), kwargs

    def _after_norm(self, name: str, norm: nn.Module, args: Any, output: Any) -> Any:
        source = self._norm_inputs.pop()
        if source is None:
            return None
        if not isinstance(output, Tensor) or output.shape != args[0].shape:
            source.note(reads_values=True)
            return None
        if source.lineage()[0] in self._roots():
            return source.child(without_streams(output), norm=name)
        for block, calls in self.calls.items():
            if name.startswith(f"{block}.") and calls and getattr(calls[-1].tokens, "shape", None) == output.shape:
                calls[-1].inner_norms.add(name.removeprefix(f"{block}."))
        return stream_at(Version(norm=name), without_streams(output))

    def _roots(self) -> list[Version]:
        return [root for calls in self.calls.values() for call in calls[-1:] for root in (call.start, call.result)]

    def _enter(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> Any:
        self.order.append(name)
        given = args[0] if args else kwargs.get(input_name(block))
        if not isinstance(given, Tensor):
            self.calls[name].append(Call(Version(), given, None))
            return None
        call = Call(Version(), without_streams(given), given.place if isinstance(given, Stream) else None)
        self.calls[name].append(call)
        stream = call.start.stream(call.tokens)
        return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {input_name(block): stream})

    def _leave(self, name: str, block: nn.Module, args: Any, result: Any) -> Any:
        call, output = self.calls[name][-1], first_of(result)
        if not isinstance(output, Stream):
            return None
        call.end, call.output = output.place, output.plain.clone()
        call.changes_in_place = any(version.was_changed() for version in output.place.lineage())
        others: list[Stream] = []
        result = without_streams(with_first(result, output.plain), others)
        for other in others:
            other.place.note(reads_values=True)
        return with_first(result, stream_at(call.result, output.plain))

    def adds_to_its_input(self, block: str) -> bool:
        """Whether the block looks like a residual one at all, be it one that we can rewire or not."""
        return any(_has_a_sum(call.start) for call in self.calls[block])

    def plan(self, blocks: list[str]) -> Plan:
        """The plan of these blocks as one stack, or a `Refusal`."""
        for name in blocks:
            if len(self.calls[name]) != 1:
                raise Refusal(name, f"it ran {len(self.calls[name])} times on the example, and must run once")
        if (order := [name for name in self.order if name in blocks]) != blocks:
            raise Refusal(order[0], "the blocks run in another order than they are listed. Pass layers= in their order")
        steps = {name: _steps(name, self.calls[name][0]) for name in blocks}
        dim = self.calls[blocks[0]][0].tokens.shape[-1]
        for name in blocks:
            if (own := self.calls[name][0].tokens.shape[-1]) != dim:
                raise Refusal(name, f"its tokens have {own} features, and those of the first block have {dim}")
        last = self.calls[blocks[-1]][0].result
        final_norms = [version.norm for version in last.children if version.norm is not None]
        return Plan(dim, steps, final_norms[0] if len(set(final_norms)) == 1 else None)

    def check_untouched_between(self, blocks: list[str]) -> None:
        """A design's state takes the place of the hidden states, so nothing else may use those between the blocks."""
        calls = [self.calls[name][0] for name in blocks]
        for name, call, following in zip(blocks, calls, calls[1:], strict=False):
            if following.follows is not call.result or call.result.is_looked_at or call.result.children:
                raise Refusal(
                    name,
                    "the model uses or changes its output before the next block, so a design's state cannot pass "
                    "between them. An ordering of one stream can",
                )


def _before_any_module(module: nn.Module, args: Any) -> None:
    """A module between a norm and the addition, such as dropout, may act only in training, unseen by the trace."""
    if args and isinstance(args[0], Stream) and args[0].place.is_a_branch:
        args[0].place.note(reads_values=True)


def _has_a_sum(version: Version) -> bool:
    return any(child.norm is None or _has_a_sum(child) for child in version.children)


def _steps(block: str, call: Call) -> tuple[Step, ...]:
    """Cuts the way from a block's input to its output into steps. One begins wherever the stream is read."""
    if not isinstance(call.tokens, Tensor) or not call.tokens.is_floating_point():
        raise Refusal(block, "its first argument is not a tensor of tokens")
    way = [] if call.end is None else call.end.lineage()
    if len(way) < 2 or way[0] is not call.start or call.output is None or call.output.shape != call.tokens.shape:
        raise Refusal(block, "its first result is not its first argument with branches added, and perhaps normalized")

    if call.changes_in_place:
        raise Refusal(block, "it changes its stream in place, other than by adding to it")

    def inside(norm: str) -> str:
        if not norm.startswith(f"{block}."):
            raise Refusal(block, f"it uses the norm {norm}, which belongs to another module")
        return norm.removeprefix(f"{block}.")

    def norms_reading(version: Version) -> list[str]:
        aside = [child for child in version.children if child not in way]
        if any(child.norm is None for child in aside):
            raise Refusal(block, "it adds to its stream, and does not go on with the result of that addition")
        return list(dict.fromkeys(inside(child.norm) for child in aside if child.norm))

    pieces: list[list[Version]] = []
    for version in way:
        if pieces:
            pieces[-1].append(version)
        is_read = bool(norms_reading(version)) or version.is_read
        if is_read and version is way[-1]:
            raise Refusal(block, "it reads its stream after the last addition")
        if (is_read or not pieces or version.norm) and version is not way[-1]:
            pieces.append([version])

    steps = []
    for first, *rest in pieces:
        sums, norms_in = [version for version in rest if version.norm is None], norms_reading(first)
        if not sums:
            raise Refusal(block, "it normalizes the stream itself at another place than right after an addition")
        if norms_in and first.is_read:
            raise Refusal(block, "it reads its stream both through a norm and directly")
        norm_out = inside(rest[-1].norm) if rest[-1].norm else None
        # Beside another norm, one on the branch counts as part of the sublayer, as in Gemma 2.
        on_branch = sums[0].branch_norm if len(sums) == 1 and not norms_in and norm_out is None else None
        steps.append(Step(len(sums), tuple(norms_in), inside(on_branch) if on_branch else None, norm_out))
    unplaced = call.inner_norms - {step.norm_branch for step in steps}
    if unplaced and not all(step.norms for step in steps):
        raise Refusal(block, "dropout or another operation lies between a branch's only norm and its addition")
    return tuple(steps)

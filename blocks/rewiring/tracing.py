"""Follows the residual stream through one call of a model, and finds its steps and their norms."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import first_of, with_first
from ..conversion.swapping import is_a_norm
from .norm_functions import BY_HAND, UNNAMED, Norm, NormFunction, renamed
from .plan import DROPS, Plan, Refusal, Step
from .running import input_name
from .sources import Source, Sources
from .stream import Place, Stream, stream_at, without_streams


@dataclass(eq=False)
class Version(Place):
    """The place of a traced tensor: a block's input, or the result of a norm or of arithmetic on another version."""

    sources: Sources
    parent: "Version | None" = None
    norm: Norm | None = None
    """The norm that made it from its parent."""
    branch: Source | None = None
    """For a sum, where its branch came from."""
    is_input: bool = False
    """Set on a block's input, and on what arithmetic makes of that before anything reads it."""
    children: list["Version"] = field(default_factory=list)
    is_read: bool = False
    is_looked_at: bool = False
    is_normalized_by_hand: bool = False
    is_closed: bool = False
    """Set on a block's input once the block has returned. Later uses of its tensors, by hooks, do not count."""
    watched: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Its tensors, each with a copy, to show a change in place."""

    def stream(self, plain: Tensor) -> Tensor:
        if self.lineage()[0].is_closed:
            return plain
        self.watched.append((plain, plain.clone()))
        return stream_at(self, plain)

    def was_changed(self) -> bool:
        return not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in self.watched)

    def lineage(self) -> list["Version"]:
        return [self] if self.parent is None else [*self.parent.lineage(), self]

    def child(self, plain: Tensor, **origin: Any) -> Tensor:
        if self.lineage()[0].is_closed:
            return plain
        self.children.append(Version(self.sources, self, **origin))
        return self.children[-1].stream(plain)

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        total = stream.plain + without_streams(branch)
        if not isinstance(branch, Stream):
            return self.child(total, branch=self.sources.of(branch))
        # Both are followed. The stream is the one that comes from the block's input through fewer norms.
        own, other = sorted([self, branch.place], key=lambda version: sum(bool(own.norm) for own in version.lineage()))
        other.note(reads_values=True)
        return own.child(total, branch=Source())

    def takes_arithmetic(self) -> bool:
        """What is added before anything has read the stream is no sublayer's output."""
        return self.is_input and not (self.is_read or self.children)

    def change(self, stream: Stream, function: Callable[[Tensor], Tensor], is_addition: bool) -> Tensor:
        result = function(stream.plain)
        if result.shape == stream.plain.shape:
            return self.child(result, is_input=True, branch=Source() if is_addition else None)
        self.note(reads_values=True)
        return result

    def carry(self, plain: Tensor) -> Tensor:
        return self.stream(plain)

    def clamp(self, stream: Stream, clamp: Callable[[Tensor], Tensor]) -> Tensor:
        return self.stream(clamp(stream.plain))

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if not self.lineage()[0].is_closed:
            self.is_read |= reads_values
            self.is_looked_at = True


@dataclass
class Call:
    """One call of a block."""

    start: Version
    result: Version
    """What the model gets in the place of `end`, so that its uses after the block are noted apart."""
    tokens: Tensor
    end: Version | None = None
    output: Tensor | None = None
    changes_in_place: bool = False
    returns_it_later: bool = False
    """Whether the stream is among its results, but not the first."""
    later_norms: dict[Norm, bool] = field(default_factory=dict)
    """The norms of its width that ran before any other block did, and whether each read tokens of its result."""


class Trace:
    """The calls of these blocks while `run()` runs. The model computes what it always does."""

    def __init__(self, model: nn.Module, blocks: list[str], run: Callable[..., Any]) -> None:
        self.calls: dict[str, list[Call]] = {name: [] for name in blocks}
        self.order: list[str] = []
        self.norms: dict[str, nn.Module] = {}
        """The modules that ran on one tensor, and returned one like it."""
        self.ahead: set[Norm] = set()
        """The norms that ran before any block did."""
        self.with_functions: set[str] = set()
        """The blocks that called a norm function."""
        self._running: list[str] = []
        self.runs, self._sources = Counter[str](), Sources(model, self._run_function, self._is_by_hand)
        self._norm_inputs: list[Version | None] = []
        self._last: tuple[str, Call] | None = None
        with ExitStack() as hooks:
            for name, module in model.named_modules():
                if is_a_norm(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._before_norm, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._after_norm, name)))
                elif name not in blocks:
                    hooks.enter_context(module.register_forward_hook(partial(self._after_module, name)))
            for name in blocks:
                block = model.get_submodule(name)
                hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(self._leave, name), prepend=True))
            run(watching=self._sources)

    def _after_module(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        self.runs[name] += 1
        if any(weight.dim() > 1 for weight in module.parameters(recurse=False)):
            self._sources.last_block = None
        output = first_of(result)
        if isinstance(output, Tensor) and not isinstance(output, Stream):
            source = self._sources.of(output)
            stays = isinstance(source.module, NormFunction) or source.module in (*self.norms, *self.calls)
            if source.tail or not stays or (args and output is args[0]):
                self._sources.note_output(name, module, args[0] if args else None, output)

    def _before_norm(self, norm: nn.Module, args: Any, kwargs: Any) -> Any:
        """A norm with further inputs, such as a gate, counts as part of a sublayer."""
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            self._norm_inputs.append(None)
            return None
        self._norm_inputs.append(self._version_of(args[0]))
        return without_streams(args), kwargs

    def _version_of(self, tensor: Tensor) -> Version:
        return tensor.place if isinstance(tensor, Stream) else Version(self._sources, is_closed=True)

    def _run_function(self, norm: NormFunction, x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if self._norm_inputs:  # A norm module is calling it.
            return compute(x)
        self.with_functions.update(self._running)
        output = self._normalized(norm, self._version_of(x), x, compute(without_streams(x)))
        if not self._running:  # Should a block add this, as it may the embedding, that is no norm of its branch.
            self._sources.set(output, Source())
        return output

    def _is_by_hand(self, root: Any) -> bool:
        if isinstance(root, Version) and not self._norm_inputs:
            root.is_normalized_by_hand = True
            self.with_functions.update(self._running)
            if self._last is not None and root is self._last[1].result:
                self._last[1].later_norms[BY_HAND] = True
        return bool(self._running) and not self._norm_inputs

    def _after_norm(self, name: str, norm: nn.Module, args: Any, output: Any) -> Any:
        version = self._norm_inputs.pop()
        if version is None or not isinstance(output, Tensor) or output.shape != args[0].shape:
            if version is not None:
                version.note(reads_values=True)
            return self._after_module(name, norm, args, output)
        self.runs[name] += 1
        self.norms[name] = norm
        return self._normalized(name, version, args[0], output)

    def _normalized(self, name: Norm, version: Version, x: Tensor, output: Tensor) -> Tensor:
        if not self.order:
            self.ahead.add(name)
        if self._last is not None:
            block, call = self._last
            if call.output is not None and output.shape[-1] == call.output.shape[-1]:
                source = self._sources.of(x)
                reads_it = source.module == block and source.tail in ("", DROPS)
                call.later_norms[name] = call.later_norms.get(name, False) or reads_it
        self._sources.set(output, Source(name))
        return version.child(without_streams(output), norm=name)

    def _enter(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> Any:
        self.order.append(name)
        self._running.append(name)
        self._last = self._sources.last_block = None
        given = args[0] if args else kwargs.get(input_name(block))
        if not isinstance(given, Tensor):
            self.calls[name].append(Call(Version(self._sources), Version(self._sources), given))
            return None
        call = Call(Version(self._sources, is_input=True), Version(self._sources), without_streams(given))
        self.calls[name].append(call)
        stream = call.start.stream(call.tokens)
        return ((stream, *args[1:]), kwargs) if args else (args, kwargs | {input_name(block): stream})

    def _leave(self, name: str, block: nn.Module, args: Any, result: Any) -> Any:
        call, output = self.calls[self._running.pop()][-1], first_of(result)
        if not isinstance(output, Stream):
            call.returns_it_later = isinstance(result, (tuple, list)) and any(isinstance(own, Stream) for own in result)
            return None
        call.end, call.output = output.place, output.plain.clone()
        call.changes_in_place = any(version.was_changed() for version in output.place.lineage())
        others: list[Stream] = []
        result = without_streams(with_first(result, output.plain), others)
        for other in others:
            other.place.note(reads_values=True)
        call.start.is_closed, self._last = True, (name, call)
        self._sources.last_block = name
        self._sources.set(output.plain, Source(name))
        return with_first(result, call.result.stream(output.plain))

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
        steps = {name: self._steps(name, self.calls[name][0]) for name in blocks}
        dim = self.calls[blocks[0]][0].tokens.shape[-1]
        for name in blocks:
            if (own := self.calls[name][0].tokens.shape[-1]) != dim:
                raise Refusal(name, f"its tokens have {own} features, and those of the first block have {dim}")
        norms = [(block, own) for block in blocks for step in steps[block] for own in sum(step.norms.values(), ())]
        for name in [f"{block}.{own}" for block, own in norms if isinstance(own, str)]:
            if not _normalizes_tokens(self.norms[name], dim):
                raise Refusal(blocks[0], f"its features are not on the last axis, as its norm {name} shows")
        last, is_post = self.calls[blocks[-1]][0], steps[blocks[-1]][-1].norm_out is not None
        # A norm of only some tokens is a pre-LN model's final norm, but a post-LN model needs one for them all.
        found = {version.norm for version in last.result.children if version.norm is not None}
        found = found if is_post else found | {name for name, reads_it in last.later_norms.items() if reads_it}
        results = [self.calls[name][0].result for name in blocks[:-1]]
        is_read = any(result.is_looked_at or result.children for result in results)
        return Plan(dim, steps, found.pop() if len(found) == 1 else None, is_read, self.order.index(blocks[0]))

    def _steps(self, block: str, call: Call) -> tuple[Step, ...]:
        first, *others = [self._step(block, *piece) for piece in _pieces(block, call)]
        arithmetic = sum(version.is_input for version in call.end.lineage()[1:]) if call.end else 0
        return replace(first, arithmetic=arithmetic), *others

    def _step(self, block: str, norms_in: list[Norm], sums: list[Version], norm_out: Norm | None) -> Step:
        sources = [version.branch or Source() for version in sums]
        module, tail = sources[0].module, max(source.tail for source in sources)
        if len(sums) == 1 and isinstance(module, NormFunction):  # We never call it, so its weights need no names.
            return Step(1, tuple(norms_in), module.renamed(lambda _: UNNAMED), norm_out, None, tail)
        if len(sums) > 1 or not isinstance(module, str) or not module.startswith(f"{block}.") or self.runs[module] != 1:
            return Step(len(sums), tuple(norms_in), None, norm_out, None, tail)
        name, is_a_norm = module.removeprefix(f"{block}."), module in self.norms
        return Step(1, tuple(norms_in), name if is_a_norm else None, norm_out, None if is_a_norm else name, tail)


def _normalizes_tokens(norm: nn.Module, dim: int) -> bool:
    mixes_tokens = isinstance(norm, (nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d))
    return not mixes_tokens and all(parameter.numel() in (1, dim) for parameter in norm.parameters())


def _has_a_sum(version: Version) -> bool:
    return any(child.branch is not None or _has_a_sum(child) for child in version.children)


def _pieces(block: str, call: Call) -> list[tuple[list[Norm], list[Version], Norm | None]]:
    """Cuts the way from a block's input to its output into steps, each as its norms and its sums.

    A step begins wherever the stream is read.
    """
    if not isinstance(call.tokens, Tensor) or not call.tokens.is_floating_point():
        raise Refusal(block, "its first argument is not a tensor of tokens")
    if call.returns_it_later:
        raise Refusal(block, "it returns its stream after another result, such as a second stream, and not first")
    way = [] if call.end is None else call.end.lineage()
    if len(way) < 2 or way[0] is not call.start or call.output is None or call.output.shape != call.tokens.shape:
        raise Refusal(block, "its first result is not its first argument with branches added, and perhaps normalized")

    if call.changes_in_place:
        raise Refusal(block, "it changes its stream in place, other than by adding to it")

    while len(way) > 1 and way[1].is_input:
        if way[0].is_read or len(way[0].children) > 1:
            raise Refusal(block, "it scales the stream that it adds a branch to, and gives the sublayer another")
        way = way[1:]

    def name_inside(name: str) -> str:
        if name == UNNAMED:
            raise Refusal(block, "it computes the weights of a norm function. Make that norm a module")
        if not name.startswith(f"{block}."):
            raise Refusal(block, f"its norm uses {name}, which belongs to another module")
        return name.removeprefix(f"{block}.")

    def inside(norm: Norm) -> Norm:
        return renamed(norm, name_inside)

    def norms_reading(version: Version) -> list[Norm]:
        aside = [child for child in version.children if child not in way]
        if any(child.branch is not None for child in aside):
            raise Refusal(block, "it adds to its stream, and does not go on with the result of that addition")
        norms = list(dict.fromkeys(inside(child.norm) for child in aside if child.norm))
        if sum(isinstance(norm, NormFunction) for norm in norms) > 1:
            raise Refusal(block, "its parallel branches have different norm functions. Make those norms modules")
        return norms

    for version in way:  # Arithmetic that leads elsewhere belongs to a sublayer.
        version.is_read |= any(child.is_input for child in version.children)
    pieces: list[list[Version]] = []
    for version in way:
        if pieces:
            pieces[-1].append(version)
        is_read = bool(norms_reading(version)) or version.is_read
        if is_read and version is way[-1]:
            raise Refusal(block, "it reads its stream after the last addition")
        if (is_read or not pieces or version.norm) and version is not way[-1]:
            pieces.append([version])

    if not pieces:
        raise Refusal(block, "it adds no branch to its first argument")
    steps = []
    for first, *rest in pieces:
        sums, norms_in = [version for version in rest if version.norm is None], norms_reading(first)
        if not sums:
            raise Refusal(block, "it normalizes the stream itself at another place than right after an addition")
        if norms_in and first.is_read:
            raise Refusal(block, "it reads its stream both through a norm and directly")
        if first.is_normalized_by_hand and not rest[-1].norm:
            advice = "Make it a module without submodules, and with Norm in its class's name"
            raise Refusal(block, f"it reads its stream through {BY_HAND}, which cannot be moved. {advice}")
        steps.append((norms_in, sums, inside(rest[-1].norm) if rest[-1].norm else None))
    if twice := [norm for *_, norm in steps if isinstance(norm, str) and any(norm in own for own, *_ in steps)]:
        raise Refusal(block, f"it applies {twice[0]} both ahead of a sublayer and after an addition")
    return steps

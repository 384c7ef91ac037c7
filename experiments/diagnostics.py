"""Measurements of any Transformer's blocks. They read the model and change nothing."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.module_tracker import ModuleTracker

from blocks import TransformerBlock
from blocks.calls import quietly

from .any_block import (
    Blocks,
    Passage,
    StreamNames,
    bare,
    checked_names,
    end_of_design,
    listed,
    skip,
    wrappers_with_designs,
)

MEASURES = ["variance", "angular_distance", "grad_norm", "median_variance", "peak_over_median"]


class BlockMonitor:
    """Measures each block of a Transformer during the last pass that you run inside `with BlockMonitor(...)`.

    Afterwards `monitor.rows` has a dict for each block, with the keys `block` (from 0), `variance`, `median_variance`,
    `peak_over_median`, `angular_distance` and `grad_norm`. What the pass did not give is NaN.

    Args:
        stack: A `Stack`, a `TransformerStack` or any sequence of blocks. Each block takes its tokens `[..., dim]`
            first, and returns them alone or first in a tuple, list or dict.
        padding_mask: Booleans with the leading axes of a block's output, True at the tokens to leave out. Our own
            blocks use the mask that they are called with.
        stream: For blocks that pass on their tokens in another way, a dict from each argument that carries them to its
            place among the results. Several are added, as with `{"x": 0, "residual": 1}`.

    Examples:
        >>> from blocks.experiments.diagnostics import BlockMonitor
        >>> stack = blocks.TransformerStack(64, heads=4, depth=2, ordering="post")
        >>> with BlockMonitor(stack) as monitor:
        ...     y = stack(torch.randn(2, 10, 64))
        >>> [round(row["variance"], 2) for row in monitor.rows]
        [1.0, 1.0]
    """

    def __init__(self, stack: Blocks, *, padding_mask: Tensor | None = None, stream: StreamNames | None = None) -> None:
        if padding_mask is not None and getattr(padding_mask, "dtype", None) != torch.bool:
            raise TypeError("padding_mask must be a bool tensor, True at padding. Try `attention_mask == 0`.")
        self.blocks, self.padding_mask, self.stream = listed(stack), padding_mask, checked_names(stream)
        self._hooks = ExitStack()
        self._clear()

    def _clear(self) -> None:
        self.rows: list[dict[str, float]] = [
            {"block": index} | dict.fromkeys(MEASURES, math.nan) for index in range(len(self.blocks))
        ]
        self._inputs: dict[nn.Module, Passage] = {}
        self._last_states: dict[nn.Module, Tensor] = {}
        self._earlier_gradients: dict[int, list[Tensor | None]] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin to measure, as entering `with` does. Use it if the forward and backward pass lie in two methods."""
        self._hooks.close()
        self._clear()
        self._parameters = [list(block.parameters()) for block in self.blocks]  # FSDP swaps them during a pass.
        for block in dict.fromkeys(self.blocks):
            places = [index for index, other in enumerate(self.blocks) if other is block]
            after = partial(self._after, places, itertools.cycle(places))  # A block may be used several times.
            self._hooks.enter_context(block.register_forward_pre_hook(self._before, with_kwargs=True))
            self._hooks.enter_context(block.register_forward_hook(after, with_kwargs=True))
            if (end := end_of_design(block)) is not None:
                self._hooks.enter_context(end.register_forward_pre_hook(partial(self._before_the_end, block)))

    def stop(self) -> None:
        """Finish measuring, as leaving `with` does. Call it before you clip or clear the gradients."""
        self._hooks.close()
        for index, earlier in self._earlier_gradients.items():
            pairs = zip((parameter.grad for parameter in self._parameters[index]), earlier, strict=True)
            added = [now if old is None else now - old for now, old in pairs if now is not None]
            if added:
                self.rows[index]["grad_norm"] = nn.utils.get_total_norm(added).item()
        self._inputs, self._last_states, self._earlier_gradients = {}, {}, {}

    def _before(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        self._inputs[block] = Passage(block, args, kwargs, self.stream)

    def _before_the_end(self, block: nn.Module, end: nn.Module, args: Any) -> None:
        self._last_states[block] = args[0]

    def _after(self, places: list[int], turns: Any, block: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        passage, repeated = self._inputs.pop(block), ModuleTracker().is_bw  # Checkpointing repeats a pass.
        if not repeated:
            index, mask = next(turns), self.padding_mask
            if mask is None and isinstance(block, TransformerBlock):
                mask = args[1] if len(args) > 1 else kwargs.get("padding_mask")
            output = self._last_states.pop(block) if block in self._last_states else passage.stream_out(result)
            self._earlier_gradients.pop(index, None)
            self.rows[index].update(dict.fromkeys(MEASURES, math.nan))
            self.rows[index].update(_measure(block, index, bare(passage.stream_in()), bare(output).detach(), mask))
        output = next(iter(passage.outputs(result).values()))
        if output.requires_grad:
            self._hooks.enter_context(output.register_hook(partial(self._note_gradients, places, repeated)))

    def _note_gradients(self, places: list[int], repeated: bool, _: Tensor) -> None:
        """The backward pass has reached the block. What its parameters hold now is from earlier batches."""
        for index in places:
            if repeated and index in self._earlier_gradients:  # Reentrant checkpointing adds each use on its own.
                continue
            gradients = (parameter.grad for parameter in self._parameters[index])
            self._earlier_gradients[index] = [None if gradient is None else gradient.clone() for gradient in gradients]


def _measure(block: nn.Module, index: int, x: Tensor, output: Tensor, mask: Tensor | None) -> dict[str, float]:
    if wrappers := wrappers_with_designs(block):
        state, output = output, wrappers[-1].design.summary(output)
        if index > 0 or x.dim() == state.dim() > output.dim():  # A model's first block takes plain tokens.
            x = wrappers[0].design.summary(x)
    after = _tokens(output, mask)
    if not after.numel():
        return {}
    variances, sizes = after.var(-1, correction=0), after.abs()
    measures = {
        "variance": variances.mean(),
        "median_variance": variances.median(),
        "peak_over_median": sizes.max() / sizes.median(),
    }
    if x.is_nested or x.shape == output.shape:
        before, after = F.normalize(_tokens(x, mask), dim=-1), F.normalize(after, dim=-1)
        # Equal to arccos of the cosine, which loses small angles.
        angles = 2 * torch.atan2((before - after).norm(dim=-1), (before + after).norm(dim=-1))
        measures["angular_distance"] = angles.mean() / math.pi
    return {name: value.item() for name, value in measures.items()}


def _tokens(stream: Tensor, mask: Tensor | None) -> Tensor:
    if stream.is_nested:  # nn.TransformerEncoder has taken the padding out.
        return torch.cat(stream.unbind()).float()
    if mask is not None:
        if mask.dim() >= stream.dim() or mask.shape != stream.shape[: mask.dim()]:
            raise ValueError(
                f"padding_mask must match the leading axes of a block's output, {tuple(stream.shape)}, "
                f"got {tuple(mask.shape)}."
            )
        stream = stream[~mask.to(stream.device)]
    return stream.reshape(-1, stream.shape[-1]).float()


def loss_rises(
    model: nn.Module,
    blocks: Blocks,
    loss: Callable[[], Tensor],
    groups: Iterable[Iterable[int]] | None = None,
    *,
    stream: StreamNames | None = None,
) -> list[float]:
    """Skip each block in turn, and return a list of how much the loss rises. It runs without dropout or gradients.

    A skipped block passes its input on. A rise is NaN if the block was not called, or if it changes its input's shape.

    Args:
        model: The whole model, which is in eval mode while this runs.
        blocks: The model's blocks, as for `BlockMonitor`.
        loss: A function without arguments that runs the model and returns a scalar. It is called several times.
        groups: Lists of block numbers, from 0. You then get one rise for each list, whose blocks are skipped together.
        stream: As for `BlockMonitor`.

    Examples:
        >>> from blocks.experiments.diagnostics import loss_rises
        >>> stack, x = blocks.TransformerStack(64, heads=4, depth=2, ordering="rezero"), torch.randn(2, 10, 64)
        >>> loss_rises(stack, stack.blocks, lambda: stack(x).square().mean())  # ReZero's blocks start as identities.
        [0.0, 0.0]
    """
    blocks, stream = listed(blocks), checked_names(stream)
    chosen = [{number} for number in range(len(blocks))] if groups is None else _checked_groups(groups, len(blocks))
    with quietly(model):
        whole, rises = float(loss()), []
    for group in chosen:
        with quietly(model), ExitStack() as hooks:
            skips = []
            for block in dict.fromkeys(blocks[number] for number in group):
                turns = [number in group for number, other in enumerate(blocks) if other is block]
                skips.append(skip(block, itertools.cycle(turns), stream, hooks))
            rise = float(loss()) - whole
        rises.append(rise if all(own and all(own) for own in skips) else math.nan)
    return rises


def _checked_groups(groups: Any, depth: int) -> list[set[int]]:
    try:
        checked = [set(map(operator.index, group)) for group in groups]
    except TypeError:
        raise TypeError("groups must be lists of block numbers, such as [[3], [3, 4]].") from None
    if outside := [number for group in checked for number in group if not 0 <= number < depth]:
        raise ValueError(f"groups holds {outside[0]}, but the blocks are numbered from 0 to {depth - 1}.")
    return checked


def output_change(initial: Tensor, current: Tensor) -> float:
    """Return the root mean square difference between two outputs for one input, which DeepNet calls the model update.

    Args:
        initial: The model's output before training, of any shape.
        current: Its output for the same input now, of the same shape.

    Examples:
        >>> from blocks.experiments.diagnostics import output_change
        >>> output_change(torch.zeros(2), torch.tensor([1.0, 7.0]))
        5.0
    """
    return (current.float() - initial.to(current.device).float()).square().mean().sqrt().item()

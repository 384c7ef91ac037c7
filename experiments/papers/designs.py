"""The claims about designs with several streams, measured after training on held-out text."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blocks import SublayerWrapper
from blocks.calls import quietly

from ..settings import Choice, PapersSettings
from .findings import Finding, seeded, trained


def bounded_outputs(settings: PapersSettings) -> Iterator[Finding]:
    """With groups of two sublayers, the last source is a block's output."""

    def variances(variant: PapersSettings) -> list[list[float]]:
        """Of each block's output. Then, as a control, of what each of pre-LN's blocks adds to its stream."""
        steps = _steps(variant)
        before, after = [state for _, state, _ in steps[::2]], [state for _, _, state in steps[1::2]]
        series = [[rows[-1] for rows in after]]
        if variant.ordering.name == "pre":
            series = [after, [output - x for x, output in zip(before, after, strict=True)]]
        return [[tokens.var(-1, correction=0).mean().item() for tokens in own] for own in series]

    depth, by_block = 2 * settings.model.depth, Choice.model_validate({"name": "attnres", "group": 2})
    (pre, added), (attnres,) = (
        np.mean([variances(variant) for variant in seeded(settings, own, depth)], axis=0) for own in ("pre", by_block)
    )
    yield Finding(
        "Attention Residuals",
        "A block's output stays bounded over depth, where pre-LN's grows",
        f"variance of block 0 and the largest of {depth}: attnres {attnres[0]:.1f} and {attnres.max():.1f}; "
        f"pre {pre[0]:.1f} and {pre.max():.1f}; what pre's blocks add, {added[0]:.1f} and {added.max():.1f}",
        "the largest is under twice the first for attnres, and over it for pre",
        attnres.max() < 2 * attnres[0] and pre.max() > 2 * pre[0],
    )


def mixing_gain(settings: PapersSettings) -> Iterator[Finding]:
    depth = 2 * settings.model.depth
    mhc, hc = (float(np.mean([_gain(v) for v in seeded(settings, own, depth)])) for own in ("mhc", "hc"))
    for name, statement, gain, rule, holds in (
        ("mhc", "stays near gain 1", mhc, "under 2", mhc < 2),
        ("hc", "can grow by orders of magnitude", hc, "over 10", hc > 10),
    ):
        measured = f"gain {gain:.2f} over {depth} blocks"
        yield Finding("mHC", f"The product of {name}'s mixes over depth {statement}", measured, rule, holds)


@torch.no_grad()
def _gain(variant: PapersSettings) -> float:
    """The paper's measure: the largest absolute sum of a row or a column, for the product from the first sublayer to
    any later one, averaged over tokens."""
    product, gains = None, []
    for wrapper, before, _ in _steps(variant):
        mix = wrapper.design.mix(before)
        product = mix if product is None else product @ mix
        gains += [product.sum(axis).abs().amax(-1).mean().item() for axis in (-1, -2)]
    return max(gains)


def _steps(variant: PapersSettings) -> list[tuple[Any, Tensor, Tensor]]:
    """Each wrapper of the trained model, with the states before and after it."""
    learner, steps = trained(variant), []
    for module in learner.modules():
        if isinstance(module, SublayerWrapper):
            module.register_forward_hook(lambda wrapper, inputs, after: steps.append((wrapper, inputs[0], after)))
    with quietly(learner):
        learner.model(learner.batches.first_validation(8)[:, :-1].to(learner.device))
    return steps


STUDIES = [bounded_outputs, mixing_gain]

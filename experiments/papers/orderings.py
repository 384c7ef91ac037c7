"""The claims about orderings of one stream."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from blocks import TransformerStack
from blocks.calls import quietly

from ..command import assembly
from ..diagnostics import output_change
from ..settings import PapersSettings
from ..training.loop import outcome
from ..training.model import mean_loss
from .findings import Finding, seeded, trained


def stream_lengths(settings: PapersSettings) -> Iterator[Finding]:
    """Xiong's Lemma 2, in its own setting: width 128, one head, square feed-forward, zero queries and keys."""
    width, depth = 128, 12

    def squared_lengths(ordering: str, seed: int) -> list[float]:
        torch.manual_seed(seed)
        stack, streams = TransformerStack(width, 1, depth, ordering, ff_dim=width), []
        block: Any
        for block in stack.blocks:
            block.attention.qkv.weight.detach()[: 2 * width] = 0
            if ordering == "post":
                block.feed_forward_residual.norm_out.register_forward_pre_hook(lambda _, x: streams.append(x[0] + x[1]))
            else:
                block.register_forward_hook(lambda _, x, y: streams.append(y))
        with quietly(stack):
            stack(torch.randn(16, 32, width))
        return [stream.square().mean().item() for stream in streams]

    seeds = range(settings.seed, settings.seed + 10 * settings.papers.seeds)  # It is about expectations, and cheap.
    post, pre = (np.mean([squared_lengths(ordering, seed) for seed in seeds], axis=0) for ordering in ("post", "pre"))
    blocks = np.arange(1, depth + 1)
    inside = (1 + blocks / 2 <= pre) & (pre <= 1 + 3 * blocks / 2)
    yield Finding(
        "Xiong, Lemma 2",
        "The input of post-LN's second norm has squared length 1.5 d",
        f"{post.mean():.3f} d",
        "within 5%",
        abs(post.mean() / 1.5 - 1) <= 0.05,
    )
    yield Finding(
        "Xiong, Lemma 2",
        "Pre-LN's stream after l blocks lies between (1 + l/2) d and (1 + 3l/2) d",
        f"{pre[-1]:.1f} d after {depth} blocks; inside at {inside.sum()} of {depth}",
        "inside at every block",
        inside.all(),
    )


def gradient_slopes(settings: PapersSettings) -> Iterator[Finding]:
    """Xiong's Theorem 1: the norm of the last feed-forward matrix's gradient, averaged over batches first."""

    def gradient_norm(variant: PapersSettings) -> float:
        learner = assembly.build_learner(variant)
        model: Any = learner.model.requires_grad_(False)
        weight = model.stack.blocks[-1].get_parameter("feed_forward.output.weight").requires_grad_()
        windows = torch.cat([learner.batches.training(step) for step in range(4)])
        (gradient,) = torch.autograd.grad(mean_loss(model, windows), weight)
        return gradient.norm().item()

    depths = settings.papers.depths
    for ordering, expected, statement in (
        ("post", 0.0, "does not shrink with depth"),
        ("pre", -0.5, "falls like 1/sqrt(N)"),
    ):
        norms = [np.mean([gradient_norm(v) for v in seeded(settings, ordering, depth)]) for depth in depths]
        slope = np.polyfit(np.log(depths), np.log(norms), 1)[0]
        yield Finding(
            "Xiong, Theorem 1",
            f"{ordering.title()}-LN's last-layer gradient {statement}",
            f"log-log slope {slope:+.2f} over {depths[0]} to {depths[-1]} blocks",
            f"within 0.15 of {expected:g}",
            abs(slope - expected) <= 0.15,
        )


def warm_up(settings: PapersSettings) -> Iterator[Finding]:
    steps, seeds = settings.trainer.max_steps // 2, settings.papers.seeds
    learned, described = [], []
    for name, ordering, warmup_steps in (
        ("post", "post", 0),
        (f"post with {steps} warm-up steps", "post", steps),
        ("pre", "pre", 0),
    ):
        variants = seeded(settings, ordering, settings.model.depth, warmup_steps=warmup_steps)
        runs = pd.DataFrame([outcome(trained(variant)) for variant in variants])
        learned.append((runs.status == "learned").sum())
        loss = runs.val_loss.astype(float).fillna(runs.initial_loss).mean()
        described.append(f"{name}: mean loss {loss:.2f}, {learned[-1]} of {seeds} seeds learn")
    yield Finding(
        "Xiong, warm-up",
        "Post-LN needs warm-up and pre-LN does not",
        "; ".join(described),
        "most post runs fail without it, and all other runs learn",
        learned[0] < seeds / 2 and learned[1] == learned[2] == seeds,
    )


def model_updates(settings: PapersSettings) -> Iterator[Finding]:
    """DeepNet's Figure 5, at its width. Rates are small enough that the normalized output does not saturate."""

    def update(variant: PapersSettings, make_optimizer: Callable[[list[Tensor]], torch.optim.Optimizer]) -> float:
        learner = assembly.build_learner(variant)
        model: Any = learner.model
        optimizer = make_optimizer(list(model.stack.parameters()))
        probe = learner.batches.first_validation(8)[:, :-1]
        hidden = quietly(model)(model.hidden)
        initial = hidden(probe)
        for step in range(3):
            mean_loss(model, learner.batches.training(step)).backward()
            optimizer.step()
            model.zero_grad()
        return output_change(initial, hidden(probe))

    narrow = settings.model_copy(update={"model": settings.model.model_copy(update={"ff_dim": 128, "heads": 2})})
    depths = settings.papers.depths
    optimizers: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
        "Adam on all parameters": lambda parameters: torch.optim.Adam(parameters, lr=1e-6),
        # DeepNorm's constants scale the weight matrices' effect, and not that of the norms' own parameters.
        "SGD on the matrices alone": lambda parameters: torch.optim.SGD([p for p in parameters if p.dim() > 1], 1e-4),
    }
    for name, make_optimizer in optimizers.items():
        post, deep = (
            [np.mean([update(v, make_optimizer) for v in seeded(narrow, ordering, depth)]) for depth in depths]
            for ordering in ("post", "deepnorm")
        )
        yield Finding(
            "DeepNet, Figure 5",
            f"The first updates grow with depth for post-LN and stay nearly constant for DeepNorm ({name})",
            f"change of the output in 3 updates, with {depths[0]} and {depths[-1]} blocks: "
            f"post {post[0]:.2g} and {post[-1]:.2g}; deepnorm {deep[0]:.2g} and {deep[-1]:.2g}",
            "post more than doubles; deepnorm stays within a factor of 2",
            post[-1] > 2 * post[0] and max(deep) < 2 * min(deep),
        )


def curse_of_depth(settings: PapersSettings) -> Iterator[Finding]:
    depth, tables = 2 * settings.model.depth, {}
    for ordering in "pre", "scaled_pre":
        rows = [row for variant in seeded(settings, ordering, depth) for row in trained(variant).history["blocks"]]
        tables[ordering] = pd.DataFrame(rows).groupby(["step", "block"]).mean()
    start = tables["pre"].loc[0].variance.to_numpy()
    last_step = {ordering: table.index.get_level_values("step").max() for ordering, table in tables.items()}
    pre, scaled = (tables[ordering].loc[last_step[ordering]] for ordering in ("pre", "scaled_pre"))
    first, last, scaled_last = pre.variance.iloc[0], pre.variance.iloc[-1], scaled.variance.iloc[-1]
    shallow, deep, scaled_deep = (
        half.angular_distance.mean() for half in (pre[: depth // 2], pre[depth // 2 :], scaled[depth // 2 :])
    )
    source = "Curse of Depth"
    yield Finding(
        source,
        "Pre-LN's stream variance grows with depth and with training",
        f"variance {first:.1f} after block 0 and {last:.1f} after block {depth - 1} ({start[-1]:.1f} before training)",
        "the last block's is twice the first's, and above its start",
        last > 2 * first and last > start[-1],
    )
    yield Finding(
        source,
        "Pre-LN's deep blocks change the stream least",
        f"angular distance {shallow:.3f} in the first half, {deep:.3f} in the second",
        "smaller in the second half",
        deep < shallow,
    )
    yield Finding(
        source,
        "LayerNorm Scaling (scaled_pre) slows the variance's growth",
        f"variance {scaled_last:.1f} after block {depth - 1}, against pre-LN's {last:.1f}",
        "below pre-LN's",
        scaled_last < last,
    )
    yield Finding(
        source,
        "LayerNorm Scaling makes deep blocks change the stream more",
        f"angular distance {scaled_deep:.3f} in the second half, against pre-LN's {deep:.3f}",
        "above pre-LN's",
        scaled_deep > deep,
    )


STUDIES = [stream_lengths, gradient_slopes, warm_up, model_updates, curse_of_depth]

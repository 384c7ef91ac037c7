"""Draws docs/orderings.png and docs/designs.png. The orderings are drawn from the terms that the wrappers use."""

import itertools
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import blocks

DOCS = Path(__file__).resolve().parents[1]
NORM, SUBLAYER, LEARNED, FIXED = "#ffd27f", "#a9cfef", "#c3e6b8", "#eeeeee"
STREAM, BRANCH = "#222222", "#666666"
Point = tuple[float, float]
Box = tuple[str, str]  # Its text and its colour.


def box(axes: Axes, at: Point, text: str, colour: str, shape: str = "round,pad=0.3") -> None:
    frame = {"boxstyle": shape, "facecolor": colour, "edgecolor": STREAM, "linewidth": 0.8}
    axes.text(*at, text, ha="center", va="center", fontsize=10, bbox=frame, zorder=3)


def plus(axes: Axes, at: Point) -> None:
    box(axes, at, "+", "white", "circle,pad=0.1")


def path(axes: Axes, *points: Point, is_stream: bool = False, gap: float = 0) -> None:
    """A line with an arrow at its end, which stops `gap` points short to leave room for a box."""
    colour, width = (STREAM, 2.0) if is_stream else (BRANCH, 1.1)
    axes.plot(*zip(*points[:-1], strict=True), color=colour, linewidth=width)
    arrow = {"arrowstyle": "-|>", "color": colour, "linewidth": width, "shrinkA": 0, "shrinkB": gap}
    axes.annotate("", points[-1], points[-2], arrowprops=arrow)


def along(axes: Axes, boxes: list[Box], left: float, right: float, y: float) -> None:
    for place, (text, colour) in enumerate(boxes, 1):
        box(axes, (left + (right - left) * place / (len(boxes) + 1), y), text, colour)


def panels(rows: int, columns: int, size: tuple[float, float], key: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=size, layout="constrained")
    figure.supxlabel(key, fontsize=10)
    all_axes = list(figure.subplots(rows, columns).flat)
    for axes in all_axes:
        axes.set_axis_off()
    return figure, all_axes


def draw_ordering(axes: Axes, name: str, layer: int = 3, note: str = "") -> None:
    terms = blocks.SublayerWrapper(8, name, layer=layer, depth=4, sublayer=0, sublayers=1).ordering
    axes.set(xlim=(0, 10), ylim=(-0.9, 2.1))
    ending = "the stack ends with a norm" if terms.final_norm else "no final norm"
    axes.set_title(f"{name}{note}  ({ending})", loc="left", fontsize=11)
    possible = [
        (terms.norm_in, ("Norm", NORM)),
        (terms.input_scale != 1, (r"$\times\,1/\sqrt{l}$", FIXED)),
        (True, ("Attention + feed-forward" if terms.parallel else "F", SUBLAYER)),
        (terms.norm_branch, ("Norm", NORM)),
        (terms.gate is not None, (r"$\times\,b$", LEARNED)),
    ]
    branch = [part for is_present, part in possible if is_present]
    path(axes, (0.3, 0), (9.8, 0), is_stream=True)
    path(axes, (0.8, 0), (0.8, 1.3), (7.6, 1.3), (7.6, 0), gap=8)
    along(axes, branch, -0.6 if terms.parallel else 0.5, 7.9, 1.3)
    plus(axes, (7.6, 0))
    axes.text(0.1, 0, "x", ha="right", va="center", fontsize=11)
    if terms.residual_scale != 1:
        box(axes, (4.2, 0), r"$\times\,(2N)^{1/4}$", FIXED)
    if terms.norm_out:
        box(axes, (8.7, 0), "Norm", NORM)


def orderings() -> Figure:
    key = (
        "Each panel is one residual connection. The thick line is the stream, and F is attention or feed-forward.\n"
        "N is the number of blocks, and $l$ a block's number from 1. Grey factors are fixed, and $b$ is learned."
    )
    figure, axes = panels(5, 2, (10.5, 7.6), key)
    names = "post", "pre", "sandwich", "branch", "deepnorm", "scaled_pre", "rezero", "parallel"
    for own, name in zip(axes, names, strict=False):
        draw_ordering(own, name)
    draw_ordering(axes[-2], "mix", layer=0, note=", in the first quarter")
    draw_ordering(axes[-1], "mix", note=", after that")
    return figure


def draw_streams(axes: Axes, title: str, read: str, branch: list[Box], mix: str | None) -> None:
    heights = [0.0, 0.5, 1.0, 1.5]
    axes.set(xlim=(-0.3, 10), ylim=(-1.2, 3.9))
    axes.set_title(title, loc="left", fontsize=11)
    axes.text(0.0, 0.75, "4 streams", rotation=90, ha="center", va="center", fontsize=10)
    for place, y in enumerate(heights):
        taken, added = 0.9 + 0.3 * place, 8.9 - 0.45 * place
        path(axes, (0.3, y), (9.8, y), is_stream=True)
        axes.plot([taken, taken], [y, 3], color=BRANCH, linewidth=1.1, marker="o", markevery=[0], markersize=5)
        path(axes, (added, 3), (added, y), gap=7)
        plus(axes, (added, y))
    path(axes, (1.4, 3), (8.2, 3), gap=38)
    box(axes, (1.35, 3), read, LEARNED)
    along(axes, branch, 1.4, 7.8, 3)
    box(axes, (8.2, 3), "one weight for\neach stream", LEARNED)
    if mix is not None:
        axes.fill([3.3, 6.1, 6.1, 3.3], [-0.25, -0.25, 1.75, 1.75], facecolor=LEARNED, edgecolor=STREAM, zorder=4)
        for start, end in itertools.product(heights, repeat=2):
            axes.plot([3.3, 6.1], [start, end], color=BRANCH, linewidth=0.7, zorder=5)
        axes.text(4.7, -0.4, mix, ha="center", va="top", fontsize=10)


def draw_attention_residuals(axes: Axes) -> None:
    axes.set(xlim=(-0.3, 10), ylim=(-1.2, 3.9))
    axes.set_title("attnres: attend to all earlier outputs (at sublayer 3)", loc="left", fontsize=11)
    for place, (y, name) in enumerate([(-0.3, "input"), (0.3, "output 1"), (0.9, "output 2")]):
        taken = 1.7 + 0.3 * place
        axes.text(1.2, y, name, ha="right", va="center", fontsize=10)
        path(axes, (1.3, y), (9.8, y), is_stream=True)
        axes.plot([taken, taken], [y, 3], color=BRANCH, linewidth=1.1, marker="o", markevery=[0], markersize=5)
    axes.plot([2, 7.4, 7.4], [3, 3, 1.5], color=BRANCH, linewidth=1.1)
    path(axes, (7.4, 1.5), (9.8, 1.5), is_stream=True)
    axes.text(8.5, 1.65, "output 3", ha="center", va="bottom", fontsize=10)
    box(axes, (2, 3), "softmax-\nweighted sum", LEARNED)
    along(axes, [("Norm", NORM), ("F", SUBLAYER)], 2.6, 7.6, 3)


def designs() -> Figure:
    key = (
        "Each panel is one residual connection for one token. Thick lines are vectors that are passed on, and F is\n"
        "attention or feed-forward. The weights in the green boxes are learned, and depend on the token."
    )
    figure, axes = panels(3, 2, (11.5, 9.0), key)
    usual = [("Norm", NORM), ("F", SUBLAYER)]
    draw_streams(axes[0], "hc: read, mix and write the streams", "weighted\nsum", usual, "any 4 x 4 matrix")
    mix = "a positive matrix whose rows and columns sum to 1"
    draw_streams(axes[1], "mhc: the same, with a constrained mix", "weighted\nsum", usual, mix)
    draw_streams(axes[2], "ihc: mhc without the mix", "weighted\nsum", usual, None)
    draw_attention_residuals(axes[4])
    read = "RMSNorm of each,\ngate each feature,\nthen the mean"
    draw_streams(axes[3], "gated: the streams are never mixed", read, [("F", SUBLAYER)], None)
    return figure


if __name__ == "__main__":
    orderings().savefig(DOCS / "orderings.png", dpi=90)
    designs().savefig(DOCS / "designs.png", dpi=90)

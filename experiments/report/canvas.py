"""What the report's figures share. A variant has one colour and one marker in all of them."""

import math
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..display import literal

Styles = dict[str, dict[str, Any]]


def styles_for(variants: list[str]) -> Styles:
    """Once the colours run out, the lines change."""
    colours, markers, lines = matplotlib.color_sequences["tab10"], "osDXvP*", ("-", "--", ":")
    return {
        variant: {
            "color": colours[index % len(colours)],
            "linestyle": lines[index // len(colours) % len(lines)],
            "marker": markers[index % len(markers)],
            "markersize": 4,
        }
        for index, variant in enumerate(variants)
    }


def grid_of_panels(count: int, row_height: float, columns: int = 2, **sharing: bool) -> tuple[Figure, list[Axes]]:
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((10 if columns > 1 else 7.5, rows * row_height + 0.5), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]
    for panel in panels[count:]:
        panel.remove()
    for panel in panels[:count]:
        panel.grid(alpha=0.25)
        panel.tick_params(labelleft=True)
    return figure, panels[:count]


def legend(figure: Figure, styles: Styles) -> None:
    handles = [Line2D([], [], **style) for style in styles.values()]
    per_row = max(1, min(4, 80 // (max(map(len, styles)) + 4)))
    figure.legend(handles, list(map(literal, styles)), loc="outside lower center", ncols=per_row, frameon=False)

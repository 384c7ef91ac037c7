"""What the report's figures share. A variant has one colour and one marker in all of them."""

import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..display import literal

Style = dict[str, Any]
Styles = dict[str, Style]
AT_THE_EDGE: dict[str, Any] = {"clip_on": False, "in_layout": False}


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


def grid_of_panels(count: int, row_height: float, columns: int = 2, **sharing: bool | str) -> tuple[Figure, list[Axes]]:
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


def legend(figure: Figure, styles: Styles, marks: dict[str, Artist] | None = None) -> None:
    """The variants, and then what each other kind of mark means."""
    entries = {name: Line2D([], [], **style) for name, style in styles.items()} | (marks or {})
    per_row = max(1, min(4, int(12 * figure.get_figwidth()) // (max(map(len, entries)) + 8)))
    labels = [wrapped(name, 70) for name in entries]
    figure.legend(entries.values(), labels, loc="outside lower center", ncols=per_row, frameon=False, fontsize="small")


def mark(marker: str = "", linestyle: Any = "", **style: Any) -> Line2D:
    """A mark for the legend, in no variant's colour."""
    return Line2D([], [], marker=marker, linestyle=linestyle, **{"color": "dimgrey", **style})


def title(place: Figure | Axes, text: str) -> None:
    if isinstance(place, Figure):
        place.suptitle(wrapped(text, int(9 * place.get_figwidth())), fontsize="medium")
    else:
        place.set_title(wrapped(text, 36), fontsize="medium")


def wrapped(text: str, width: int) -> str:
    return literal(textwrap.fill(text, width, break_on_hyphens=False))

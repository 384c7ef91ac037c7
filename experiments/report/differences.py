"""The figure that gives the answer: each variant's difference from the baseline, with its interval."""

import math

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from ..analysis import roles
from ..analysis.records import SummaryRow, by_setting
from ..analysis.study import Study
from ..display import listed
from .canvas import AT_THE_EDGE, Style, Styles, grid_of_panels, legend, mark, title, wrapped

HALO = withStroke(linewidth=4, foreground="white")  # Keeps the line at 0 out of a label.


def differences(study: Study, summary: list[SummaryRow], styles: Styles, margin: float, most: int) -> Figure:
    """One panel for each of the first `most` settings, sorted and on one scale."""
    grouped = dict(list(by_setting(summary).items())[:most])
    shown, longest = [row for rows in grouped.values() for row in rows], max(map(len, grouped.values()))
    columns = 2 if max(len(row.variant) for row in shown) <= 24 else 1
    figure, panels = grid_of_panels(len(grouped), 1.6 + 0.4 * longest, columns, sharex=True)
    ends = [end for row in shown if row.is_tested for end in (row.low, row.high)]
    ends = ends or [row.difference for row in shown if pd.notna(row.difference)]
    low, high = min([-margin, *ends]), max([margin, *ends])
    limits = low - 0.1 * (high - low), high + 0.1 * (high - low)
    for panel, (setting, rows) in zip(panels, grouped.items(), strict=True):
        band = panel.axvspan(-margin, margin, color="grey", alpha=0.15, linewidth=0)
        panel.axvline(0, color="black", linewidth=0.8)
        rows = sorted(rows, key=_place)
        for place, row in enumerate(rows):
            _mark_difference(panel, row, place, styles[row.variant], limits)
        panel.set(xlim=limits, ylim=(longest - 0.4, -0.75), xlabel="difference (nats); lower is better")
        panel.set_yticks(range(len(rows)), [wrapped(row.variant, 36) for row in rows])
        panel.tick_params(labelbottom=True)
        panel.grid(False, axis="y")
        title(panel, roles.spelt_out(study.settings[setting]))
    varying = list(map(roles.short, roles.varying_keys([row.example.variant_values for row in shown])))
    title(figure, f"Validation loss minus that of {study.baseline}, by {listed(varying or ['variant'])}")
    marks: dict[str, Artist] = {
        "mean over the seeds": mark("o"),
        "95% interval, for all comparisons at once": mark(linestyle="-", linewidth=2),
        f"equal, if the whole interval is within {margin:g} nats": band,
    }
    if any(not row.is_tested and pd.notna(row.difference) for row in shown):
        marks["untested"] = mark("o", markerfacecolor="white")
    legend(figure, {}, marks)
    return figure


def _place(row: SummaryRow) -> float:
    if row.variant == row.baseline:
        return 0
    return math.inf if math.isnan(row.difference) else row.difference


def _mark_difference(panel: Axes, row: SummaryRow, place: int, style: Style, limits: tuple[float, float]) -> None:
    style = style | AT_THE_EDGE | {"marker": "o", "markersize": 7}
    if row.variant == row.baseline:
        at, text = 0.0, "baseline"
    elif pd.isna(row.difference):
        return
    else:
        at, text = float(np.clip(row.difference, *limits)), f"{row.difference:+.3f}"
    if pd.notna(row.low):
        panel.plot([row.low, row.high], [place, place], color=style["color"], linewidth=2)
    elif row.variant != row.baseline:
        style["markerfacecolor"], text = "white", f"{text}, untested"
    panel.plot(at, place, **style)
    side = "left" if at in (0, limits[0]) else "center"
    if at == limits[1]:
        side = "right"
    offset = (3 if side == "left" else 0, 6)
    panel.annotate(
        text, (at, place), offset, textcoords="offset points", ha=side, fontsize="small", path_effects=[HALO]
    )

"""The figure that gives the answer: each variant's difference from the baseline, with its interval."""

import math

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis import roles
from ..analysis.study import Row, Study, grouped
from ..display import listed
from .canvas import AT_THE_EDGE, Style, Styles, grid_of_panels, legend, mark, title, wrapped

BUDGETS = {"model.parameters": "size", "trainer.time_budget": "time"}


def differences(study: Study, summary: list[Row], styles: Styles, margin: float, most: int) -> Figure:
    """One panel for each baseline in each of the first `most` settings, sorted and on one scale."""
    settings = list(grouped(summary, "setting").values())[:most]
    by_panel = [rows for own in settings for rows in grouped(own, "baseline").values()]
    shown, longest = [row for rows in by_panel for row in rows], max(map(len, by_panel))
    columns = 2 if max(len(row.variant) for row in shown) <= 24 else 1
    figure, panels = grid_of_panels(len(by_panel), 1.5 + 0.3 * longest, columns, sharex=True)
    ends = [end for row in shown if row.is_tested for end in (row.low, row.high)]
    ends = ends or [row.difference for row in shown if pd.notna(row.difference)]
    low, high = min([-margin, *ends]), max([margin, *ends])
    limits = low - 0.1 * (high - low), high + 0.1 * (high - low)
    for panel, rows in zip(panels, by_panel, strict=True):
        band = panel.axvspan(-margin, margin, color="grey", alpha=0.15, linewidth=0)
        panel.axvline(0, color="black", linewidth=0.8)
        rows = sorted(rows, key=_place)
        for place, row in enumerate(rows):
            _mark_difference(panel, row, place, styles[row.variant], limits)
        panel.set(xlim=limits, ylim=(longest - 0.4, -0.6), xlabel="difference (nats); lower is better")
        panel.set_yticks(range(len(rows)), [wrapped(row.variant, 36) for row in rows])
        panel.tick_params(labelbottom=True)
        panel.grid(False, axis="y")
        against = f"against {rows[0].baseline}" if len(study.baselines) > 1 else ""
        title(panel, ", ".join(filter(None, [roles.spelt_out(study.settings[rows[0].setting]), against])))
    varying = list(map(roles.short, roles.varying_keys([row.variant_values for row in shown])))
    baseline = "each baseline" if len(study.baselines) > 1 else study.baselines[0]
    equal = [word for key, word in BUDGETS.items() if all(_share(rows, key) for rows in by_panel)]
    budget = f" at equal {listed(equal)}" if equal else ""
    title(figure, f"Validation loss minus that of {baseline}{budget}, by {listed(varying or ['variant'])}")
    marks: dict[str, Artist] = {
        "mean over the seeds": mark("o"),
        "95% interval, for all comparisons at once": mark(linestyle="-", linewidth=2),
        f"equal, if the whole interval is within {margin:g} nats": band,
    }
    if any(not row.is_tested and pd.notna(row.difference) for row in shown):
        marks["not tested"] = mark("o", markerfacecolor="white")
    legend(figure, {}, marks)
    return figure


def _share(rows: list[Row], key: str) -> bool:
    first = rows[0].settings.get(key)
    return first is not None and all(row.settings.get(key) == first for row in rows)


def _place(row: Row) -> float:
    if row.variant == row.baseline:
        return 0
    return math.inf if math.isnan(row.difference) else row.difference


def _mark_difference(panel: Axes, row: Row, place: int, style: Style, limits: tuple[float, float]) -> None:
    """Its value stands beside the panel, where it can cover nothing."""
    style = style | AT_THE_EDGE | {"marker": "o", "markersize": 7}
    words = [] if pd.isna(row.difference) else [f"{row.difference:+.3f}"]
    if row.is_tested:
        panel.plot([row.low, row.high], [place, place], color=style["color"], linewidth=2)
    else:
        words.append(row.conclusion)
    if row.variant == row.baseline:
        panel.plot(0, place, **style)
    elif pd.notna(row.difference):
        face = style["color"] if row.is_tested else "white"
        panel.plot(np.clip(row.difference, *limits), place, markerfacecolor=face, **style)
    panel.text(1.02, place, ", ".join(words), transform=panel.get_yaxis_transform(), va="center", fontsize="small")

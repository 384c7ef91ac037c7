"""The report's figures. A variant has one colour and one marker in all of them."""

import textwrap
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from ..display import literal
from ..store.runs import TABLES
from .statistics import cells, scored

Styles = dict[str, dict[str, Any]]
BLOCK_MEASURES = {"variance": "stream variance", "grad_norm": "gradient norm", "angular_distance": "angular distance"}


def styles_for(variants: list[str]) -> Styles:
    colours, markers = matplotlib.color_sequences["tab10"], "osD^vPX"
    return {
        variant: {"color": colours[index % len(colours)], "marker": markers[index % len(markers)], "markersize": 4}
        for index, variant in enumerate(variants)
    }


def loss_against_rate(runs: pd.DataFrame, styles: Styles) -> Figure:
    """A panel for each setting: lines are means over seeds, and faint dots single runs."""
    settings = list(runs.setting.unique())
    columns = min(len(settings), 2)
    figure, panels = _figure(-(-len(settings) // columns), columns, styles, 10 if columns > 1 else 7.5, 4.2)
    for panel, setting in zip(panels, settings, strict=False):
        own = scored(runs)[runs.setting == setting]
        for variant, means in cells(own).groupby("variant"):
            singles = own[own.variant == variant]
            panel.plot(means.lr, means.loss, **styles[variant])
            panel.plot(singles.lr, singles.score, ".", color=styles[variant]["color"], alpha=0.3)
        if own.frequency_loss.notna().any():
            level = own.frequency_loss.max()
            panel.axhline(level, color="grey", linestyle=":", label="character frequencies alone")
            panel.legend(fontsize="small", frameon=False, loc="best")
        title = literal(textwrap.fill(setting, 55))
        panel.set(xscale="log", xlabel="learning rate", ylabel="validation loss (nats)", title=title)
        panel.set_xticks(rates := sorted(own.lr.unique()), [f"{rate:g}" for rate in rates])
        panel.minorticks_off()
    for panel in panels[len(settings) :]:
        panel.remove()
    return figure


def training_curves(best_runs: pd.DataFrame, styles: Styles) -> Figure:
    figure, (losses, changes) = _figure(1, 2, styles, 10, 3.8)
    for variant, metrics in _tables(best_runs, "metrics.csv").items():
        means = metrics.groupby("step").mean().replace(np.inf, np.nan)
        losses.plot(means.train_loss.dropna(), markevery=0.2, **styles[variant])
        changes.plot(means.output_change.dropna(), **styles[variant])
    losses.set(xlabel="step", ylabel="training loss (nats)", title="Training loss")
    changes.set(xlabel="updates", ylabel="RMS change of the stack's output", title="The first updates")
    return figure


def block_diagnostics(best_runs: pd.DataFrame, styles: Styles) -> Figure | None:
    if not (tables := _tables(best_runs, "diagnostics.csv")):
        return None
    figure, panels = _figure(2, 3, styles, 10, 2.9)
    last = max(table.step.max() for table in tables.values())
    moments = [(step, measure) for step in (0, last) for measure in BLOCK_MEASURES]
    for panel, (step, measure) in zip(panels, moments, strict=True):
        for variant, table in tables.items():
            panel.plot(table[table.step == step].groupby("block")[measure].mean(), **styles[variant])
        panel.set(xlabel="block", title=f"{BLOCK_MEASURES[measure]}, {'last step' if step else 'at the start'}")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        low, high = panel.dataLim.intervaly
        if measure != "angular_distance" and 0 < 10 * low < high < np.inf:
            panel.set_yscale("log")
            panel.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1e3 * low else (1,)))
    return figure


def _tables(runs: pd.DataFrame, name: str) -> dict[str, pd.DataFrame]:
    """For each variant, the rows of one file from all its runs."""
    found = {}
    for variant, own in runs.groupby("variant"):
        if arrays := [tables[name] for tables in own.tables if name in tables]:
            found[variant] = pd.DataFrame(np.concatenate(arrays), columns=TABLES[name])
    return found


def _figure(rows: int, columns: int, styles: Styles, width: float, row_height: float) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, rows * row_height + 0.5), layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.grid(alpha=0.25)
    handles = [Line2D([], [], **style) for style in styles.values()]
    per_row = max(1, min(4, 80 // (max(map(len, styles)) + 4)))
    figure.legend(handles, list(map(literal, styles)), loc="outside lower center", ncols=per_row, frameon=False)
    return figure, panels

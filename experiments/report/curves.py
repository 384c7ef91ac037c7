"""The figures of how each variant trained: its losses, its first updates, and what its blocks did."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from ..analysis.study import Row
from ..store.runs import TABLES
from .canvas import Styles, grid_of_panels, legend, wrapped

BLOCK_MEASURES = {"variance": "stream variance", "grad_norm": "gradient norm", "angular_distance": "angular distance"}
FINAL_MEASURES = {
    "median_variance": "median token's variance",
    "peak_over_median": "largest / median activation",
    "loss_rise": "loss rise if skipped (nats)",
}


def training(runs: list[Row], styles: Styles) -> Figure | None:
    if not (tables := _tables(runs, "metrics.csv")):
        return None
    figure = Figure((10, 7), layout="constrained")
    panels = figure.subplot_mosaic("VV;TU")
    validation, losses, changes = panels["V"], panels["T"], panels["U"]
    later = []
    for variant, metrics in tables.items():
        means = metrics.groupby("step").mean().replace(np.inf, np.nan)
        curve = means.train_loss.dropna()
        losses.plot(curve, markevery=0.2, **styles[variant])
        changes.plot(means.output_change.dropna(), **styles[variant])
        later += list(curve.iloc[len(curve) // 8 :])
    if later and max(later) > min(later):  # The first fall is alike for all, and would flatten the rest.
        pad = (max(later) - min(later)) / 20
        losses.set_ylim(min(later) - pad, max(later) + pad)
    _validation(validation, tables, styles)
    losses.set(xlabel="step", ylabel="training loss (nats)", title="Training loss")
    changes.set(xlabel="updates", ylabel="RMS change of the output", title="The first updates")
    for panel in panels.values():
        panel.grid(alpha=0.25)
    legend(figure, {variant: styles[variant] for variant in tables})
    return figure


def _validation(panel: Axes, tables: dict[str, pd.DataFrame], styles: Styles) -> None:
    """Without the loss before training, which would flatten the rest."""
    by_step = {}
    for variant, metrics in tables.items():
        scored = metrics[(metrics.step > 0) & np.isfinite(metrics.val_loss)]
        by_step[variant] = scored.groupby("step").val_loss.agg(["mean", "min", "max"])
    has_curves = any(len(losses) > 1 for losses in by_step.values())
    for place, (variant, losses) in enumerate(by_step.items()):
        colour = styles[variant]["color"]
        if has_curves:
            panel.plot(losses["mean"], **styles[variant])
            panel.fill_between(losses.index, losses["min"], losses["max"], color=colour, alpha=0.2, linewidth=0)
        else:  # One validation each, so the variants stand side by side.
            panel.plot([place] * len(losses), losses["mean"], **styles[variant])
            panel.vlines([place] * len(losses), losses["min"], losses["max"], color=colour)
    moment = "" if has_curves else " at the last step"
    panel.set(ylabel="validation loss (nats)", title=f"Validation loss{moment}: the mean, and the range over the seeds")
    if has_curves:
        panel.set_xlabel("step")
    else:
        names = [wrapped(variant, 24) for variant in by_step]
        panel.set_xticks(
            range(len(names)), names, rotation=0 if len(names) < 6 else 30, ha="center" if len(names) < 6 else "right"
        )
        panel.set_xlim(-0.5, len(names) - 0.5)


def blocks(runs: list[Row], styles: Styles) -> Figure | None:
    if not (tables := _tables(runs, "diagnostics.csv")):
        return None
    moments = [(is_last, measure) for is_last in (False, True) for measure in BLOCK_MEASURES]
    if any(table.median_variance.notna().any() for table in tables.values()):
        moments += [(True, measure) for measure in FINAL_MEASURES]
    figure, panels = grid_of_panels(len(moments), 2.9, columns=3)
    for panel, (is_last, measure) in zip(panels, moments, strict=True):
        for variant, table in tables.items():
            rows = table[table.step == (table.step.max() if is_last else 0)]
            panel.plot(rows.groupby("block")[measure].mean().dropna(), **styles[variant])
        title = (BLOCK_MEASURES | FINAL_MEASURES)[measure]
        panel.set_title(f"{title}, {'last step' if is_last else 'at the start'}", fontsize=10)
        panel.set_xlabel("block")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        low, high = panel.dataLim.intervaly
        if measure != "angular_distance" and 0 < 10 * low < high < np.inf:
            panel.set_yscale("log")
            panel.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1e3 * low else (1,)))
    legend(figure, styles)
    return figure


def _tables(runs: list[Row], name: str) -> dict[str, pd.DataFrame]:
    """For each variant, the rows of one file from all its runs."""
    arrays: dict[str, list[np.ndarray]] = {}
    for run in runs:
        if name in run.tables:
            arrays.setdefault(run.variant, []).append(run.tables[name])
    return {variant: pd.DataFrame(np.concatenate(arrays[variant]), columns=TABLES[name]) for variant in sorted(arrays)}

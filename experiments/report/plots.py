"""The figures that compare variants. Panels side by side share one scale, which spans the differences that matter.

`most` limits the panels of a figure.
"""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..analysis.statistics import cells, scored, searched_runs
from ..analysis.variants import short
from ..analysis.yardsticks import Yardsticks
from ..display import literal
from .canvas import Styles, grid_of_panels, legend, styles_for

AT_THE_EDGE: dict[str, Any] = {"clip_on": False, "in_layout": False}
LOSS = "validation loss (nats)"


def differences(summary: pd.DataFrame, styles: Styles, margin: float, most: int) -> Figure:
    """Each variant's difference from the baseline, with its interval. A hollow mark was not tested."""
    by_setting = list(summary.groupby("setting", sort=False))[:most]
    shown = pd.concat([rows for _, rows in by_setting])
    variants, baseline = list(dict.fromkeys(shown.variant)), shown.baseline.iloc[0]
    figure, panels = grid_of_panels(len(by_setting), 1.3 + 0.36 * len(variants), sharex=True)
    ends = pd.concat([shown.low, shown.high] if shown.p.count() else [shown.difference]).dropna()
    low, high = min([-margin, *ends]), max([margin, *ends])
    low, high = low - 0.1 * (high - low), high + 0.1 * (high - low)
    for panel, (setting, rows) in zip(panels, by_setting, strict=True):
        band = panel.axvspan(-margin, margin, color="grey", alpha=0.15, linewidth=0)
        panel.axvline(0, color="black", linewidth=0.8)
        for row in rows.itertuples():
            _mark_difference(panel, row, variants.index(row.variant), styles[row.variant], (low, high))
        panel.set(xlim=(low, high), ylim=(len(variants) - 0.4, -0.75))
        panel.set_xlabel(literal(f"loss minus {baseline}'s (nats); lower is better"))
        panel.set_yticks(range(len(variants)), list(map(literal, variants)))
        panel.tick_params(labelbottom=True)
        panel.grid(False, axis="y")
        _title(panel, setting if len(by_setting) > 1 else "")
    labels = [f"equal within {margin:g}", "95% interval, for all comparisons at once"]
    bar = panels[0].plot([], [], color="black", linewidth=2)[0]
    figure.legend([band, bar], labels, loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return figure


def _mark_difference(panel: Axes, row: Any, place: int, style: dict[str, Any], limits: tuple[float, float]) -> None:
    style = style | AT_THE_EDGE | {"markersize": 7}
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
    panel.annotate(text, (at, place), offset, textcoords="offset points", ha=side, fontsize="small")


def loss_against_rate(runs: pd.DataFrame, yardsticks: Yardsticks, styles: Styles, most: int) -> Figure:
    """A panel for each setting: lines are means over seeds, faint dots single runs, and rings tested means."""
    runs = scored(runs[runs.setting.isin(runs.setting.unique()[:most])])
    searched = searched_runs(runs)
    tested = cells(runs[(runs.role == "test") & (runs.lr == runs.chosen_lr)])
    means = cells(searched)
    best = means.sort_values("loss").drop_duplicates(["setting", "variant"])
    bottom, top = _loss_limits(pd.concat([searched.score, tested.loss]), best)
    figure, panels = grid_of_panels(runs.setting.nunique(), 4.2, sharey=True)
    for panel, setting in zip(panels, runs.setting.unique(), strict=True):
        for variant, own in means[means.setting == setting].groupby("variant"):
            colour = styles[variant]["color"]
            singles = searched[(searched.setting == setting) & (searched.variant == variant)]
            panel.plot(own.lr, own.loss, **styles[variant])
            panel.plot(singles.lr, singles.score, ".", color=colour, alpha=0.3)
            above = own.lr[own.loss > top]
            panel.plot(above, [top] * len(above), "^", color=colour, **AT_THE_EDGE)
        for cell in tested[tested.setting == setting].itertuples():
            panel.plot(cell.lr, cell.loss, "o", color=styles[cell.variant]["color"], fillstyle="none", markersize=10)
        panel.set(xscale="log", xlabel="learning rate", ylabel=LOSS, ylim=(bottom, top))
        _yardstick_lines(panel, yardsticks.get(setting, {}))
        rates = sorted(runs.lr[runs.setting == setting].unique())
        rates = rates[:: math.ceil(len(rates) / 8)]
        panel.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
        panel.minorticks_off()
        _title(panel, setting)
    legend(figure, styles)
    return figure


def _loss_limits(scores: pd.Series, best: pd.DataFrame) -> tuple[float, float]:
    """From the lowest loss to a little above the worst variant's best. Collapsed runs would flatten the rest."""
    if not scores.count():
        return 0, 1
    learners = best[best.learned > 0]
    lowest, worst = scores.min(), (learners if len(learners) else best).loss.max()
    top = min(worst + max(0.25, (worst - lowest) / 2), scores.max())
    pad = max(top - lowest, 0.01) / 20
    return lowest - pad, top + pad


def _yardstick_lines(panel: Axes, yardsticks: dict[str, float]) -> None:
    bottom, top = panel.get_ylim()
    for name, loss in yardsticks.items():
        if bottom < loss < top:
            panel.axhline(loss, color="grey", linestyle=":")
            place = panel.get_yaxis_transform()
            panel.text(0.99, loss, name.replace("_", " "), transform=place, ha="right", va="bottom", color="dimgrey")


def loss_against_numbers(
    summary: pd.DataFrame, runs: pd.DataFrame, styles: Styles, most: int
) -> Iterator[tuple[str, Figure]]:
    """For each swept number, such as depth: the loss at each variant's rate, with its spread over seeds."""
    table = summary.merge(
        runs[["setting", "variant", "setting_values", "variant_values"]].drop_duplicates(["setting", "variant"])
    )
    settings, variants = (
        pd.DataFrame(list(table[name]), dtype=object) for name in ("setting_values", "variant_values")
    )
    for key in settings:
        rows = table.assign(x=settings[key], panel=_other_values(settings, key), line=table.variant)
        if by_panel := _panels(rows)[:most]:
            yield key, _loss_against(key, by_panel, styles)
    for key in variants:  # The argument of an ordering or a norm.
        rows = table.assign(x=variants[key], panel=table.setting, line=_other_values(variants, key))
        if by_panel := _panels(rows)[:most]:
            lines = sorted({line for _, own in by_panel for line in own.line})
            yield key, _loss_against(key, by_panel, styles_for(lines))


def _other_values(values: pd.DataFrame, key: str) -> list[str]:
    """Each row's label without this key, and without any that merely follows it."""
    text = values.map(str)
    own = text[key].nunique()
    follows = [
        name for name in text if text[name].nunique() == len(set(zip(text[name], text[key], strict=True))) == own
    ]
    others = text.drop(columns=follows)
    return [", ".join(f"{short(name)}={others.at[row, name]}" for name in others) for row in others.index]


def _panels(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    rows = rows[[type(x) in (int, float) for x in rows.x]].astype({"x": float})
    return [(title, own) for title, own in rows.groupby("panel", sort=False) if own.x.nunique() > 1]


def _loss_against(key: str, by_panel: list[tuple[str, pd.DataFrame]], styles: Styles) -> Figure:
    shown = pd.concat([rows for _, rows in by_panel])
    spread = shown.spread.fillna(0)
    bottom, top = _loss_limits(pd.concat([shown.loss - spread, shown.loss + spread]), shown)
    figure, panels = grid_of_panels(len(by_panel), min(max(0.5 * len(styles), 3.6), 6.5), sharey=True)
    for panel, (title, rows) in zip(panels, by_panel, strict=True):
        for variant, own in rows.sort_values("x").groupby("line"):
            panel.errorbar(own.x, own.loss, own.spread.fillna(0), capsize=2, **styles[variant])
            above = own.x[own.loss > top]
            panel.plot(above, [top] * len(above), "^", color=styles[variant]["color"], **AT_THE_EDGE)
        ticks = sorted(rows.x.unique())
        wide = 0 < 16 * ticks[0] <= ticks[-1]
        panel.set(xscale="log" if wide else "linear", xlabel=literal(key), ylabel=LOSS, ylim=(bottom, top))
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.minorticks_off()
        _title(panel, title)
    legend(figure, styles)
    return figure


def _title(panel: Axes, text: str) -> None:
    panel.set_title(literal(textwrap.fill(text, 55)), fontsize="medium")

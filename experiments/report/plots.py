"""The loss against the rate, against each swept number, and against what a variant costs.

Panels side by side share one scale, which spans the differences that matter. `most` limits the panels of a figure.
"""

import math
from collections.abc import Iterator

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from ..analysis import roles
from ..analysis.study import Row, Study, grouped
from ..analysis.summary import Yardsticks, cells, tried, with_one_block
from ..display import listed, literal
from .answer import YARDSTICKS
from .canvas import AT_THE_EDGE, Style, Styles, grid_of_panels, legend, mark, styles_for, title

LOSS = "validation loss (nats)"
MOST_SHORT_LINES = 6  # More lines of two points only cross. The figure of differences shows them better.
YARDSTICK_LINES = {"one_block": "-.", "triples": "--", "pairs": ":", "frequencies": (0, (1, 4))}
SPREAD = "standard deviation over seeds"


def loss_against_rate(study: Study, yardsticks: Yardsticks, styles: Styles, most: int) -> Figure:
    """A panel for each setting: lines are means over seeds, faint dots single runs, and rings tested means."""
    runs = study.compared[study.compared.variant.isin(styles)]
    runs = runs[runs.setting.isin(runs.setting.unique()[:most])]
    searched, shallow = tried(runs), with_one_block(study).variant
    tested = cells(runs[(runs.stage == "test") & (runs.lr == runs.chosen_lr)])
    means = cells(searched)
    best = means.sort_values("loss").drop_duplicates(["setting", "variant"])
    bottom, top = _loss_limits(pd.concat([searched.val_loss, tested.loss]), pd.concat([best, tested]))
    figure, panels = grid_of_panels(runs.setting.nunique(), 4.2, sharey=True)
    marks = {"single run": mark(".", alpha=0.3), **_above_the_top(means, top)}
    if len(tested):
        marks["mean of the tested seeds"] = mark("o", fillstyle="none", markersize=10)
    for panel, setting in zip(panels, runs.setting.unique(), strict=True):
        for variant, own in means[means.setting == setting].groupby("variant"):
            colour = styles[variant]["color"]
            singles = searched[(searched.setting == setting) & (searched.variant == variant)]
            panel.plot(own.lr, own.loss, **styles[variant])
            panel.plot(singles.lr, singles.val_loss, ".", color=colour, alpha=0.3)
            above = own.lr[_is_above(own, top)]
            panel.plot(above, [top] * len(above), "^", color=colour, **AT_THE_EDGE)
        for cell in tested[tested.setting == setting].itertuples():
            panel.plot(cell.lr, cell.loss, "o", color=styles[cell.variant]["color"], fillstyle="none", markersize=10)
        panel.set(xscale="log", xlabel="learning rate", ylabel=LOSS, ylim=(bottom, top))
        for name, loss in yardsticks.get(setting, {}).items():
            if bottom < loss < top:  # Named in the legend, where no point can lie under the name.
                label = f"{shallow[setting]} with one block" if name == "one_block" else YARDSTICKS[name]
                marks[label] = mark(linestyle=YARDSTICK_LINES[name], linewidth=1)
                panel.axhline(loss, color="dimgrey", linestyle=YARDSTICK_LINES[name], linewidth=1)
        rates = sorted(runs.lr[runs.setting == setting].unique())
        rates = rates[:: math.ceil(len(rates) / 8)]
        panel.set_xticks(rates, [f"{rate:.3g}" for rate in rates])
        panel.minorticks_off()
        title(panel, roles.spelt_out(study.settings[setting]))
    title(figure, f"{'Pilot' if len(tested) else 'Mean validation'} loss by learning rate")
    legend(figure, styles, marks)
    return figure


def _is_above(means: pd.DataFrame, top: float) -> pd.Series:
    return (means.loss > top) | (means.diverged > 0)


def _above_the_top(means: pd.DataFrame, top: float) -> dict[str, Artist]:
    return {"loss above the plot, or not finite": mark("^")} if _is_above(means, top).any() else {}


def _loss_limits(scores: pd.Series, best: pd.DataFrame) -> tuple[float, float]:
    """From the lowest loss to a little above the worst variant's best. Collapsed runs would flatten the rest."""
    if not scores.count():
        return 0, 1
    learners = best[best.learned > 0]
    lowest, worst = scores.min(), (learners if len(learners) else best).loss.max()
    top = min(scores.max(), worst + max(0.25, (worst - lowest) / 2))  # The first wins if no mean is finite.
    pad = max(top - lowest, 0.01) / 20
    return lowest - pad, top + pad


def loss_against_costs(study: Study, summary: list[Row], styles: Styles, most: int) -> Figure | None:
    """For each setting, the loss against the number of parameters and against the time of a run."""
    measured = grouped([row for row in summary if row.parameters > 0 and row.learned == row.runs], "setting")
    if not (by_panel := [rows for rows in measured.values() if len(rows) > 1][:most]):
        return None
    figure, panels = grid_of_panels(2 * len(by_panel), 3.6, sharey="row")
    for rows, by_size, by_time in zip(by_panel, panels[::2], panels[1::2], strict=True):
        for panel, cost, label in (by_size, "parameters", "parameters"), (by_time, "seconds", "seconds for one run"):
            for row in rows:
                style: Style = styles[row.variant] | {"markersize": 6}
                panel.errorbar(getattr(row, cost), row.loss, 0 if math.isnan(row.spread) else row.spread, **style)
            panel.set(xlabel=label, ylabel=LOSS, xmargin=0.1)
            title(panel, roles.spelt_out(study.settings[rows[0].setting]))
        by_size.xaxis.set(major_locator=MaxNLocator(5, integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))
        by_time.set_xlim(0, 1.1 * max(row.seconds for row in rows))  # Times are rough, so small gaps should look small.
    title(figure, "Mean validation loss by size and by time")
    shown = {row.variant for rows in by_panel for row in rows}
    dots = {name: style | {"linestyle": "", "markersize": 6} for name, style in styles.items() if name in shown}
    legend(figure, dots, {SPREAD: mark("|", markersize=12)})
    return figure


def loss_against_numbers(summary: list[Row], styles: Styles, most: int) -> Iterator[tuple[str, Figure]]:
    """For each swept number, such as depth: the loss at each variant's rate. Keys that vary together get one figure."""
    names = ["variant", "loss", "spread", "learned", "diverged"]
    table = pd.DataFrame([[getattr(row, name) for name in names] for row in summary], columns=names)
    settings = pd.DataFrame([row.setting_values for row in summary], dtype=object)
    variants = pd.DataFrame([row.variant_values for row in summary], dtype=object)
    values, drawn = pd.concat([settings, variants], axis=1), set[str]()
    for key in values:
        together = _varying_with(key, values)
        rows = table.assign(x=values[key], panel=_labels(settings, together), line=table.variant)
        if key in variants:  # A compared key, or the argument of an ordering or a norm.
            rows["line"] = [label or "all variants" for label in _labels(variants, together)]
        by_panel = _panels(rows)[:most]
        lines = sorted({line for _, own in by_panel for line in own.line})
        only_cross = len(lines) > MOST_SHORT_LINES and all(own.x.nunique() == 2 for _, own in by_panel)
        if by_panel and key not in drawn and not only_cross:
            drawn.update(together)
            # A line through several variants takes a colour that none of them has.
            own_styles = styles_for(list(dict.fromkeys([*styles, *lines])))
            yield key, _loss_against(key, together, by_panel, {line: own_styles[line] for line in lines})


def _varying_with(key: str, values: pd.DataFrame) -> list[str]:
    """The key, and those whose values go one to one with its own."""
    text = values.map(str)
    count = text[key].nunique()
    return [name for name in text if text[name].nunique() == len(set(zip(text[name], text[key], strict=True))) == count]


def _labels(values: pd.DataFrame, without: list[str]) -> list[str]:
    varying = [name for name in values if name not in without and values[name].map(str).nunique() > 1]
    return [roles.spelt_out({name: values.at[row, name] for name in varying}) for row in values.index]


def _panels(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    rows = rows[[type(x) in (int, float) for x in rows.x]].astype({"x": float})
    return [(name, own) for name, own in rows.groupby("panel", sort=False) if own.x.nunique() > 1]


def _loss_against(key: str, together: list[str], by_panel: list[tuple[str, pd.DataFrame]], styles: Styles) -> Figure:
    shown = pd.concat([rows for _, rows in by_panel])
    spread = shown.spread.fillna(0)
    bottom, top = _loss_limits(pd.concat([shown.loss - spread, shown.loss + spread]), shown)
    figure, panels = grid_of_panels(len(by_panel), min(max(0.5 * len(styles), 3.6), 6.5), sharey=True)
    for panel, (name, rows) in zip(panels, by_panel, strict=True):
        for variant, own in rows.sort_values("x").groupby("line"):
            panel.errorbar(own.x, own.loss, own.spread.fillna(0), capsize=2, **styles[variant])
            above = own.x[_is_above(own, top)]
            panel.plot(above, [top] * len(above), "^", color=styles[variant]["color"], **AT_THE_EDGE)
        ticks = sorted(rows.x.unique())
        wide = 0 < 16 * ticks[0] <= ticks[-1]
        panel.set(xscale="log" if wide else "linear", xlabel=literal(key), ylabel=LOSS, ylim=(bottom, top))
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.minorticks_off()
        title(panel, name)
    title(figure, f"Mean validation loss by {listed(together)}")
    legend(figure, styles, {SPREAD: mark("|", markersize=12), **_above_the_top(shown, top)})
    return figure

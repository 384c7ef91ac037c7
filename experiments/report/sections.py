"""What the page and the terminal say about each setting."""

from dataclasses import dataclass

import pandas as pd

from ..analysis import roles, statistics
from ..analysis.records import RunRecord, SummaryRow, by_baseline, by_setting, every_comparison, frame
from ..analysis.study import Study
from ..analysis.yardsticks import Yardsticks
from . import answer, paper
from .recipe import recipe

MOST_RATES = 24  # A random search gives each run a rate of its own, and a table of those would be nearly empty.
HEADER = [
    "variant",
    "rate",
    "learned",
    "loss",
    "spread",
    "sensitivity",
    "difference",
    "interval",
    "detectable",
    "conclusion",
]


@dataclass
class Section:
    setting: str
    verdicts: list[str]
    costs: list[str]
    rows: dict[str, list[list[str]]]
    """By baseline, under `HEADER`."""
    recipe: str
    for_a_paper: paper.Table | None
    grid_title: str
    grid_header: list[str]
    grid: list[list[str]]


def for_each_setting(study: Study, summary: list[SummaryRow], yardsticks: Yardsticks, margin: float) -> list[Section]:
    places, rows_of, runs = answer.decimals(margin), by_setting(summary), study.searched
    grids: dict[str, dict[str, dict[float, str]]] = {setting: {} for setting in study.settings}
    with_choices = frame(runs).assign(variant=[f"{run.variant}, {run.choice}".removesuffix(", ") for run in runs])
    for cell in statistics.cells(statistics.searched_runs(with_choices)).itertuples():
        text = f"{_number(cell.loss, places)} ({cell.learned} of {cell.runs})"
        grids[cell.setting].setdefault(cell.variant, {})[cell.lr] = text
    tested = {(row.setting, row.variant) for row in summary}
    waiting: dict[str, list[RunRecord]] = {}
    for run in runs:
        if (run.setting, run.variant) not in tested:
            waiting.setdefault(run.setting, []).append(run)
    comparisons = sum(row.is_tested for row in every_comparison(summary))
    with_pilots, sections = {run.setting for run in runs if run.role == "pilot"}, []
    for setting, grid in grids.items():
        rows, own = rows_of.get(setting, []), yardsticks.get(setting, {})
        rates = sorted({rate for cells in grid.values() for rate in cells})
        loss_name = "Mean pilot loss" if setting in with_pilots else "Mean loss"
        shown = grid if study.has_rates and len(rates) <= MOST_RATES else {}
        caption, swept = recipe(rows, comparisons, margin), roles.spelt_out(study.settings[setting])
        section = Section(
            setting=setting,
            verdicts=answer.verdicts(rows, margin) + answer.simpler_models(own, _with_one_block(study, setting)),
            costs=answer.costs(rows, own),
            rows={name: [_row(row, places) for row in against] for name, against in by_baseline(rows).items()},
            recipe=caption,
            for_a_paper=paper.table(rows, swept, caption, places) if rows else None,
            grid_title=f"{loss_name} at each learning rate (in brackets, how many of the runs learned)",
            grid_header=["variant", *(f"{rate:g}" for rate in rates)],
            grid=[[name, *(cells.get(rate, "") for rate in rates)] for name, cells in shown.items()],
        )
        section.verdicts += answer.still_in_the_pilot(waiting.get(setting, []))
        sections.append(section)
    return sections


def _with_one_block(study: Study, setting: str) -> str:
    run = study.with_one_block.get(setting)
    return run.variant if run and (run.variant != study.baseline or study.further_baselines) else "the baseline"


def _row(row: SummaryRow, places: int) -> list[str]:
    return [
        row.variant,
        f"{row.lr:g}" if row.lr else "",
        f"{row.learned} of {row.runs}",
        _number(row.loss, places),
        _number(row.spread, places),
        _number(row.sensitivity, places) if row.rates > 1 else "",
        _number(row.difference, places, "+"),
        "" if pd.isna(row.low) else f"{row.low:+.{places}f} to {row.high:+.{places}f}",
        _number(row.detectable, places),
        row.conclusion,
    ]


def _number(value: float, places: int, sign: str = "") -> str:
    return "" if pd.isna(value) else f"{value:{sign}.{places}f}"

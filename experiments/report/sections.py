"""What the page and the terminal say about each setting."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..analysis import statistics
from ..analysis.study import Study
from ..analysis.yardsticks import Yardsticks
from . import answer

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
    "verdict",
]


@dataclass
class Section:
    setting: str
    verdicts: list[str]
    costs: list[str]
    rows: list[list[str]]
    """Under `HEADER`."""
    grid_title: str
    grid_header: list[str]
    grid: list[list[str]]


def for_each_setting(study: Study, summary: pd.DataFrame, yardsticks: Yardsticks, margin: float) -> list[Section]:
    runs, summary_rows, places = study.compared, list(summary.itertuples()), answer.decimals(margin)
    grids: dict[str, dict[str, dict[float, str]]] = {setting: {} for setting in runs.setting}
    for cell in statistics.cells(statistics.searched_runs(runs)).itertuples():
        text = f"{_number(cell.loss, places)} ({cell.learned} of {cell.runs})"
        grids[cell.setting].setdefault(cell.variant, {})[cell.lr] = text
    tested = set(zip(summary.setting, summary.variant, strict=True))
    waiting = runs[[names not in tested for names in zip(runs.setting, runs.variant, strict=True)]]
    with_pilots, sections = set(runs.setting[runs.role == "pilot"]), []
    for setting, grid in grids.items():
        rows = [row for row in summary_rows if row.setting == setting]
        own, rates = yardsticks.get(setting, {}), sorted({rate for cells in grid.values() for rate in cells})
        section = Section(
            setting=setting,
            verdicts=answer.verdicts(rows, own, margin),
            costs=answer.costs(rows, own),
            rows=[_row(row, places) for row in rows],
            grid_title=f"{'Pilot' if setting in with_pilots else 'Validation'} loss (runs that learned) by rate",
            grid_header=["variant", *(f"{rate:g}" for rate in rates)],
            grid=[[name, *(cells.get(rate, "") for rate in rates)] for name, cells in grid.items() if study.has_rates],
        )
        if len(waiting):
            section.verdicts += answer.still_in_the_pilot(waiting[waiting.setting == setting])
        sections.append(section)
    return sections


def _row(row: Any, places: int) -> list[str]:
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
        row.conclusion if pd.notna(row.p) else row.verdict,
    ]


def _number(value: float, places: int, sign: str = "") -> str:
    return "" if pd.isna(value) else f"{value:{sign}.{places}f}"

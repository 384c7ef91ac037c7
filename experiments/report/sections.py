"""What the page and the terminal say about each setting."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..analysis import roles, summary
from ..analysis.study import Caution, Row, Study, grouped
from ..analysis.summary import Yardsticks
from . import answer, cautions, paper
from .answer import number
from .recipe import recipe

MOST_RATES = 24  # A random search gives each run a rate of its own, and a table of those would be nearly empty.


@dataclass
class Section:
    setting: str
    verdicts: list[str]
    cautions: list[Caution]
    costs: list[str]
    rows: dict[str, list[dict[str, str]]]
    """By baseline."""
    recipe: str
    for_a_paper: paper.Table | None
    grid_title: str
    grid: list[dict[str, str]]


def for_each_setting(
    study: Study, every: list[Row], yardsticks: Yardsticks, comparisons: int, margin: float
) -> Iterator[Section]:
    places, rows_of = answer.decimals(margin), grouped(every, "setting")
    tried = summary.tried(study.searched)
    cells_of = grouped(summary.cells(tried, ["setting", "variant", "choice"]), "setting")
    for setting, runs in grouped(study.searched, "setting").items():
        rows, simpler = rows_of.get(setting, []), yardsticks.get(setting, {})
        firsts, tested = [row for row in rows if row.place == 0], {row.variant for row in rows}
        waiting = answer.still_in_the_pilot([run for run in runs if run.variant not in tested])
        doubts, caption = cautions.for_setting(study, runs, rows, simpler, margin), recipe(firsts, comparisons, margin)
        swept, matters = roles.spelt_out(study.settings[setting]), [own.matter for own in (*study.gaps, *doubts)]
        loss = "Mean pilot loss" if any(run.stage == "pilot" for run in runs) else "Mean loss"
        yield Section(
            setting=setting,
            verdicts=answer.verdicts(rows, margin) + answer.simpler_models(simpler, rows) + waiting,
            cautions=doubts,
            costs=answer.costs(firsts, simpler),
            rows={name: [_cells(row, places) for row in own] for name, own in grouped(rows, "baseline").items()},
            recipe=caption,
            for_a_paper=paper.table(rows, swept, caption, matters, places) if rows else None,
            grid_title=f"{loss} at each learning rate (in brackets, how many of the runs learned)",
            grid=_by_rate(cells_of.get(setting, []), places),
        )


def _cells(row: Row, places: int) -> dict[str, str]:
    return {
        "variant": row.variant,
        "rate": f"{row.lr:g}" if row.lr else "",
        "learned": f"{row.learned} of {row.runs}",
        "loss": number(row.loss, places),
        "spread": number(row.spread, places),
        "sensitivity": number(row.sensitivity, places) if row.rates > 1 else "",
        "difference": number(row.difference, places, "+"),
        "interval": f"{row.low:+.{places}f} to {row.high:+.{places}f}" if row.is_tested else "",
        "detectable": number(row.detectable, places),
        "conclusion": row.conclusion,
    }


def _by_rate(cells: list[Row], places: int) -> list[dict[str, str]]:
    rates, rows = sorted({cell.lr for cell in cells if cell.lr}), dict[str, dict[str, str]]()
    for cell in cells if 0 < len(rates) <= MOST_RATES else []:
        name, loss = f"{cell.variant}, {cell.choice}".removesuffix(", "), number(cell.loss, places)
        row = rows.setdefault(name, {"variant": name} | {f"{rate:g}": "" for rate in rates})
        row[f"{cell.lr:g}"] = f"{'diverged' if cell.diverged else loss} ({cell.learned} of {cell.runs})"
    return list(rows.values())

"""Writes a study's tables, its figures and one self-contained page, and prints the answer."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..analysis import statistics, summary, yardsticks
from ..analysis.study import UNPUBLISHED, Study
from ..display import png, print_table, svg
from ..store import files
from ..store.ownership import CREATOR, DETAILED
from . import confirmation, curves, plots, sections
from .canvas import Styles, styles_for
from .cautions import cautions

SCOPE = "Runs this small show mechanisms and stability, not quality at scale."
MARGIN = 0.02
MOST_SETTINGS, SAMPLE = 12, 2  # A panel takes half a second. Of a larger sweep, figures show only a sample.
ALSO_AS_PNG = ("differences", "loss_vs_lr")
PRINTED_COLUMNS = ["variant", "rate", "learned", "loss", "spread", "difference", "verdict"]


def publish(study: Study, out: Path, margin: float | None) -> None:
    margin = margin or study.plan.margin or MARGIN
    measured = yardsticks.measure(study)
    table = summary.summarize(study, measured, margin)
    out.mkdir(parents=True, exist_ok=True)
    styles = styles_for(sorted(study.runs.variant.unique()))
    images = {name: _save(figure, out, name) for name, figure in _figures(study, table, measured, styles, margin)}
    for name, own, hidden in ("runs", study.runs, UNPUBLISHED), ("summary", table, summary.UNPUBLISHED):
        files.write_csv(out / f"{name}.csv", own.drop(columns=hidden).assign(lr=own.lr.where(own.lr > 0)))
    if not study.elsewhere:
        files.write_csv(out / "yardsticks.csv", yardsticks.as_table(measured))

    parts = sections.for_each_setting(study, table, measured, margin)
    notes = cautions(study, table, measured, margin)
    commands = [] if study.elsewhere else confirmation.commands(out, study.compared, table)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html.jinja").render(
        study=study,
        sections=parts,
        header=sections.HEADER,
        cautions=notes,
        scope=SCOPE,
        margin=margin,
        comparisons=table.p.count(),
        images=images,
        has_loss_rises=curves.has_loss_rises(study.compared),
        most_panels=_panels(study),
        confirmation=commands,
        colours={variant: to_hex(style["color"]) for variant, style in styles.items()},
    )
    files.write_text(out / "report.html", page)
    _print(study, parts, notes, commands)
    print(f"Report: {(out / 'report.html').absolute()}")


def _panels(study: Study) -> int:
    return MOST_SETTINGS if study.compared.setting.nunique() <= MOST_SETTINGS else SAMPLE


def _figures(
    study: Study, table: pd.DataFrame, measured: yardsticks.Yardsticks, styles: Styles, margin: float
) -> Iterator[tuple[str, Figure]]:
    runs, most = study.compared, _panels(study)
    if study.has_rates and len(runs):
        yield "loss_vs_lr", plots.loss_against_rate(runs, measured, styles, most)
    if table.empty:
        return
    yield "differences", plots.differences(table, styles, margin, most)
    for key, figure in plots.loss_against_numbers(table, runs, styles, most):
        yield "loss_vs_" + re.sub(r"[^\w.-]", "_", key), figure
    tested = statistics.tested_runs(runs).merge(table[["setting", "variant", "lr"]])
    for number, setting in enumerate(runs.setting.unique()[: DETAILED if most == MOST_SETTINGS else 1], 1):
        for name, draw in ("curves", curves.training), ("blocks", curves.blocks):
            if drawn := draw(tested[tested.setting == setting], styles):
                yield f"{name}_{number}", drawn


def _save(figure: Figure, out: Path, name: str) -> str:
    """Writes the figure's files, and returns it as the page embeds it."""
    image = png(figure, CREATOR)
    figure.set_layout_engine("none")  # It is laid out now, and that is most of the work.
    files.write_bytes(out / f"{name}.svg", svg(figure, CREATOR))
    if name in ALSO_AS_PNG:
        files.write_bytes(out / f"{name}.png", image)
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def _print(study: Study, parts: list[sections.Section], notes: list[str], commands: list[str]) -> None:
    shown = parts[:MOST_SETTINGS]
    for part in shown:
        where = f", with {part.setting}" if part.setting else ""
        if part.grid:
            print_table(f"\n{part.grid_title}{where}", part.grid_header, part.grid)
        rows = [[row[sections.HEADER.index(column)] for column in PRINTED_COLUMNS] for row in part.rows]
        print_table(f"Against {study.baseline}", PRINTED_COLUMNS, rows)
    for note in notes:
        print(f"Caution: {note}")
    if commands and shown == parts:
        print("To confirm the leaders on fresh seeds:", *commands, sep="\n  ")
    for part in shown:
        print(f"\nThe answer, with {part.setting}:" if part.setting else "\nThe answer:")
        print("\n".join(f"  {sentence}" for sentence in part.verdicts + part.costs))
    if shown != parts:
        print(f"\nThe report has the other {len(parts) - len(shown)} settings.")
    print("" if study.elsewhere else f"\n{SCOPE}")

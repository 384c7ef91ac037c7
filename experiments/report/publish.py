"""Writes a study's tables, its figures and one self-contained page, and prints the answer."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..analysis import summary, yardsticks
from ..analysis.records import SummaryRow, by_setting, every_comparison
from ..analysis.study import Study, tested
from ..display import pdf, png, print_table, svg
from ..store import files
from ..store.ownership import DETAILED, REPORT_FILES, write_listed
from . import confirmation, curves, paper, plots, sections
from .canvas import Styles, styles_for
from .cautions import cautions
from .differences import differences

SCOPE = "Runs this small show mechanisms and stability, not quality at scale."
MARGIN = 0.02
MOST_SETTINGS, SAMPLE = 12, 2  # A panel takes half a second. Of a larger sweep, figures show only a sample.
MOST_VARIANTS = 30  # As many as can be told apart in a figure.
ALSO_AS_PNG = ("differences", "loss_vs_lr")
PRINTED_COLUMNS = ["variant", "rate", "learned", "loss", "spread", "difference", "conclusion"]


def publish(study: Study, out: Path, margin: float | None) -> None:
    margin = margin or study.plan.margin or MARGIN
    measured = yardsticks.measure(study)
    rows = summary.summarize(study, measured, margin)
    styles = styles_for(_drawn_variants(study, rows))
    contents: dict[str, bytes] = {}
    images = {name: _render(figure, name, contents) for name, figure in _figures(study, rows, measured, styles, margin)}
    runs = pd.DataFrame([run.columns for run in study.runs], dtype=object)
    for name, table in ("runs", runs), ("summary", summary.as_table(rows)):
        contents[f"{name}.csv"] = files.as_csv(table.assign(lr=table.lr.where(table.lr > 0)))
    contents["comparisons.csv"] = files.as_csv(summary.comparisons_table(rows))
    if not study.elsewhere:
        contents["yardsticks.csv"] = files.as_csv(yardsticks.as_table(study, measured))

    parts = sections.for_each_setting(study, rows, measured, margin)
    tables = [part.for_a_paper for part in parts if part.for_a_paper]
    contents |= {"table.tex": paper.as_latex(tables), "table.md": paper.as_markdown(tables)}
    notes = cautions(study, rows, measured, margin)
    commands = [] if study.elsewhere else confirmation.commands(out, study, rows)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html.jinja").render(
        study=study,
        sections=parts,
        header=sections.HEADER,
        cautions=notes,
        scope=SCOPE,
        margin=margin,
        comparisons=sum(row.is_tested for row in every_comparison(rows)),
        images=images,
        has_loss_rises=curves.has_loss_rises(study.compared),
        most_panels=_panels(study),
        confirmation=commands,
        drawn_variants=len(styles),
        variants=len({run.variant for run in study.searched}),
        colours={variant: to_hex(style["color"]) for variant, style in styles.items()},
    )
    out.mkdir(parents=True, exist_ok=True)
    write_listed(out, contents | {"report.html": page.encode()}, REPORT_FILES)
    _print(study, parts, notes, commands)
    print(f"Report: {(out / 'report.html').absolute()}")


def _drawn_variants(study: Study, rows: list[SummaryRow]) -> list[str]:
    """The baselines, and the variants that rank highest in any setting."""
    names = {run.variant for run in study.searched or study.runs}
    ranked = sorted((place, row.variant) for own in by_setting(rows).values() for place, row in enumerate(own))
    in_order = [*(row.baseline for row in every_comparison(rows)), *(name for _, name in ranked), *sorted(names)]
    return sorted([name for name in dict.fromkeys(in_order) if name in names][:MOST_VARIANTS])


def _panels(study: Study) -> int:
    return MOST_SETTINGS if len(study.settings) <= MOST_SETTINGS else SAMPLE


def _figures(
    study: Study, rows: list[SummaryRow], measured: yardsticks.Yardsticks, styles: Styles, margin: float
) -> Iterator[tuple[str, Figure]]:
    most = _panels(study)
    detailed = DETAILED if most == MOST_SETTINGS else 1
    rows = [row for row in rows if row.variant in styles]
    if study.has_rates and any(run.variant in styles for run in study.compared):
        yield "loss_vs_lr", plots.loss_against_rate(study, measured, styles, most)
    if not rows:
        return
    yield "differences", differences(study, rows, styles, margin, most)
    for key, figure in plots.loss_against_numbers(rows, styles, most):
        yield "loss_vs_" + re.sub(r"[^\w.-]", "_", key), figure
    if costs := plots.loss_against_costs(study, rows, styles, detailed):
        yield "loss_vs_cost", costs
    at_best_rates = {(row.setting, row.variant, row.lr) for row in rows}
    runs = [run for run in tested(study.compared) if (run.setting, run.variant, run.lr) in at_best_rates]
    for number, setting in enumerate(list(study.settings)[:detailed], 1):
        for name, draw in ("curves", curves.training), ("blocks", curves.blocks):
            if drawn := draw([run for run in runs if run.setting == setting], styles):
                yield f"{name}_{number}", drawn


def _render(figure: Figure, name: str, contents: dict[str, bytes]) -> str:
    """Adds the figure's files to `contents`, and returns it as the page embeds it."""
    image = png(figure)
    figure.set_layout_engine("none")  # It is laid out now, and that is most of the work.
    contents[f"{name}.svg"], contents[f"{name}.pdf"] = svg(figure), pdf(figure)
    if name in ALSO_AS_PNG:
        contents[f"{name}.png"] = image
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def _print(study: Study, parts: list[sections.Section], notes: list[str], commands: list[str]) -> None:
    shown = parts[:MOST_SETTINGS]
    for part in shown:
        where = f", with {part.setting}" if part.setting else ""
        if part.grid:
            print_table(f"\n{part.grid_title}{where}", part.grid_header, part.grid)
        for baseline, own in part.rows.items():
            rows = [[row[sections.HEADER.index(column)] for column in PRINTED_COLUMNS] for row in own]
            print_table(f"Against {baseline}", PRINTED_COLUMNS, rows)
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

"""Writes a study's tables, its figures and one self-contained page, and prints the answer."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from ..analysis import summary
from ..analysis.study import Row, Study, grouped
from ..analysis.summary import Yardsticks
from ..display import pdf, png, print_table, svg
from ..store.ownership import DETAILED, REPORT_FILES, write_listed
from . import confirmation, curves, paper, plots, tables
from .canvas import Styles, styles_for
from .differences import differences
from .sections import Section, for_each_setting

SCOPE = "Runs this small show mechanisms and stability, not quality at scale."
MARGIN = 0.02
MOST_SETTINGS, SAMPLE = 12, 2  # A panel takes half a second. Of a larger sweep, figures show only a sample.
MOST_VARIANTS = 30  # As many as can be told apart in a figure.
ALSO_AS_PNG = ("differences", "loss_vs_lr")
PRINTED_COLUMNS = ["variant", "rate", "learned", "loss", "spread", "difference", "conclusion"]


def publish(study: Study, out: Path, margin: float | None) -> None:
    margin = margin or study.plan.margin or MARGIN
    yardsticks = summary.yardsticks(study)
    table = summary.summarize(study, yardsticks, margin)
    rows, comparisons = list(table.itertuples()), int(table.is_tested.sum())
    sections = list(for_each_setting(study, rows, yardsticks, comparisons, margin))
    for_a_paper = [section.for_a_paper for section in sections if section.for_a_paper]
    contents = tables.as_files(study, table, yardsticks)
    contents |= {"table.tex": paper.as_latex(for_a_paper), "table.md": paper.as_markdown(for_a_paper)}
    styles = styles_for(_drawn_variants(study, rows))
    images = {name: _render(own, name, contents) for name, own in _figures(study, rows, yardsticks, styles, margin)}
    commands = [] if study.elsewhere else confirmation.commands(out, study, rows)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html.jinja").render(
        study=study,
        sections=sections,
        scope=SCOPE,
        margin=margin,
        comparisons=comparisons,
        images=images,
        most_panels=_panels(study),
        confirmation=commands,
        colours={variant: to_hex(style["color"]) for variant, style in styles.items()},
    )
    out.mkdir(parents=True, exist_ok=True)
    write_listed(out, contents | {"report.html": page.encode()}, REPORT_FILES)
    _print(study, sections, commands)
    print(f"Report: {(out / 'report.html').absolute()}")


def _drawn_variants(study: Study, rows: list[Row]) -> list[str]:
    """The baselines, and the variants that rank highest in any setting."""
    names = set(study.searched.variant) or set(study.runs.variant)
    by_setting = grouped([row for row in rows if row.place == 0], "setting")
    ranked = sorted((place, row.variant) for own in by_setting.values() for place, row in enumerate(own))
    in_order = [*(row.baseline for row in rows), *(name for _, name in ranked), *sorted(names)]
    return sorted([name for name in dict.fromkeys(in_order) if name in names][:MOST_VARIANTS])


def _panels(study: Study) -> int:
    return MOST_SETTINGS if len(study.settings) <= MOST_SETTINGS else SAMPLE


def _figures(
    study: Study, every: list[Row], yardsticks: Yardsticks, styles: Styles, margin: float
) -> Iterator[tuple[str, Figure]]:
    most, every = _panels(study), [row for row in every if row.variant in styles]
    detailed, rows = DETAILED if most == MOST_SETTINGS else 1, [row for row in every if row.place == 0]
    if study.compared.lr[study.compared.variant.isin(styles)].any():
        yield "loss_vs_lr", plots.loss_against_rate(study, yardsticks, styles, most)
    if not rows:
        return
    yield "differences", differences(study, every, styles, margin, most)
    for key, figure in plots.loss_against_numbers(rows, styles, most):
        yield "loss_vs_" + re.sub(r"[^\w.-]", "_", key), figure
    if costs := plots.loss_against_costs(study, rows, styles, detailed):
        yield "loss_vs_cost", costs
    at_best_rates = {(row.setting, row.variant, row.lr) for row in rows}
    runs = [
        run
        for run in summary.tested(study.compared).itertuples()
        if (run.setting, run.variant, run.lr) in at_best_rates
    ]
    for place, setting in enumerate(list(study.settings)[:detailed], 1):
        for name, draw in ("curves", curves.training), ("blocks", curves.blocks):
            if drawn := draw([run for run in runs if run.setting == setting], styles):
                yield f"{name}_{place}", drawn


def _render(figure: Figure, name: str, contents: dict[str, bytes]) -> str:
    """Adds the figure's files to `contents`, and returns it as the page embeds it."""
    image = png(figure)
    figure.set_layout_engine("none")  # It is laid out now, and that is most of the work.
    contents[f"{name}.svg"], contents[f"{name}.pdf"] = svg(figure), pdf(figure)
    if name in ALSO_AS_PNG:
        contents[f"{name}.png"] = image
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def _print(study: Study, sections: list[Section], commands: list[str]) -> None:
    shown = sections[:MOST_SETTINGS]
    for section in shown:
        where = f", with {section.setting}" if section.setting else ""
        if section.grid:
            print_table(
                f"\n{section.grid_title}{where}", list(section.grid[0]), [list(row.values()) for row in section.grid]
            )
        for baseline, rows in section.rows.items():
            print_table(
                f"Against {baseline}", PRINTED_COLUMNS, [[row[name] for name in PRINTED_COLUMNS] for row in rows]
            )
    for gap in study.gaps:
        print(f"Caution: {gap}")
    if commands and shown == sections:
        print("To confirm the leaders on fresh seeds:", *commands, sep="\n  ")
    for section in shown:
        print(f"\nThe answer, with {section.setting}:" if section.setting else "\nThe answer:")
        sentences = [*section.verdicts, *(f"Caution: {caution}" for caution in section.cautions), *section.costs]
        print("\n".join(f"  {sentence}" for sentence in sentences))
    if shown != sections:
        print(f"\nThe report has the other {len(sections) - len(shown)} settings.")
    print("" if study.elsewhere else f"\n{SCOPE}")

"""Writes a study's tables, its plot and one self-contained page, and prints the short of it."""

import base64
import shlex
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.colors import to_hex

from ..display import png, print_table
from ..store import files
from ..store.ownership import CREATOR
from . import plots, statistics
from .cautions import cautions
from .sources import UNPUBLISHED, Study

SCOPE = "Runs this small show mechanisms and stability, not quality at scale."
HEADER = ["variant", "best rate", "learned", "loss", "spread", "sensitivity", "difference", "interval", "detectable"]
FRESH_SEEDS, LEADERS = 8, 2
# A figure takes about a second and 100 kB, so only the first settings get them.
PLOTTED, DETAILED = 12, 4


def publish(study: Study, out: Path) -> None:
    runs, baseline = study.runs, study.baseline
    summary = statistics.summarize(runs, baseline)
    notes = cautions(study, summary)
    files.write_csv(out / "runs.csv", runs.drop(columns=UNPUBLISHED))
    files.write_csv(out / "summary.csv", summary)

    styles, settings = plots.styles_for(sorted(runs.variant.unique())), list(summary.setting.unique())
    overview = png(plots.loss_against_rate(runs[runs.setting.isin(settings[:PLOTTED])], styles), CREATOR)
    files.write_bytes(out / "loss_vs_lr.png", overview)
    sections = [
        _section(runs[runs.setting == setting], rows, styles, detailed=setting in settings[:DETAILED])
        for setting, rows in summary.groupby("setting", sort=False)
    ]
    confirmation = _confirmation(out, runs, summary)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    environment.filters["base64"] = lambda image: base64.b64encode(image).decode()
    page = environment.get_template("page.html.jinja").render(
        sections=sections,
        header=HEADER,
        baseline=baseline,
        cautions=notes,
        scope=SCOPE,
        run_count=len(runs),
        comparisons=summary.p.notna().sum(),
        overview=overview,
        plotted=PLOTTED,
        confirmation=confirmation,
        commands=study.plan.commands,
        colours={variant: to_hex(style["color"]) for variant, style in styles.items()},
    )
    files.write_text(out / "report.html", page)

    for section in sections[:PLOTTED]:
        print_table(f"\nValidation loss (runs that learned) by rate, with {section['setting']}", *section["grid"])
        brief = [[*row[:4], row[6], row[-1]] for row in section["rows"]]
        print_table(f"At the best rate, against {baseline}", [*HEADER[:4], HEADER[6], "verdict"], brief)
        print(section["answer"])
    if len(sections) > PLOTTED:
        print(f"\nThe report has the other {len(sections) - PLOTTED} settings.")
    print("", *(f"Caution: {note}" for note in notes), SCOPE, sep="\n")
    if confirmation and len(sections) <= PLOTTED:
        print("To confirm the leaders on fresh seeds:", *confirmation, sep="\n  ")
    print(f"Report: {(out / 'report.html').absolute()}")


def _section(runs: pd.DataFrame, summary: pd.DataFrame, styles: plots.Styles, detailed: bool) -> dict[str, Any]:
    cells = statistics.cells(runs)
    cells["text"] = [f"{_number(cell.loss)} ({cell.learned} of {cell.runs})" for cell in cells.itertuples()]
    grid = cells.pivot(index="variant", columns="lr", values="text").fillna("")
    section = {
        "setting": summary.setting.iloc[0],
        "answer": _answer(summary),
        "rows": [_row(row) for row in summary.itertuples()],
        "grid": (["variant", *(f"{rate:g}" for rate in grid.columns)], grid.reset_index().to_numpy().tolist()),
    }
    if detailed:
        best_runs = runs.merge(summary[["variant", "lr"]])
        section["curves"] = png(plots.training_curves(best_runs, styles))
        if diagnostics := plots.block_diagnostics(best_runs, styles):
            section["diagnostics"] = png(diagnostics)
    return section


def _row(row: Any) -> list[str]:
    return [
        row.variant,
        f"{row.lr:g}",
        f"{row.learned} of {row.runs}",
        _number(row.loss),
        _number(row.spread),
        _number(row.sensitivity) if row.rates > 1 else "",
        _number(row.difference, "+"),
        "" if pd.isna(row.low) else f"{row.low:+.3f} to {row.high:+.3f}",
        _number(row.detectable),
        row.verdict,
    ]


def _number(value: float, sign: str = "") -> str:
    return "" if pd.isna(value) else f"{value:{sign}.3f}"


def _answer(summary: pd.DataFrame) -> str:
    if not summary.learned.any():
        return "No variant learned at any rate."
    leader, tested = summary.iloc[0], summary[summary.p.notna()]
    sentences = [f"{leader.variant} has the lowest mean loss, {leader.loss:.3f}."]
    for verdict, lead in (
        ("better", "Better than"),
        ("worse", "Worse than"),
        ("not distinguishable", "Not distinguishable from"),
    ):
        if names := list(tested.variant[tested.verdict == verdict]):
            sentences.append(f"{lead} {leader.baseline}: {', '.join(names)}.")
    if len(tested):
        least, most = f"{tested.detectable.min():.3f}", f"{tested.detectable.max():.3f}"
        reach = least if least == most else f"{least} to {most}, by variant"
        sentences.append(f"The smallest difference this sweep could detect is {reach}.")
    elif len(summary) > 1:
        sentences.append("No difference could be tested.")
    return " ".join(sentences)


def _confirmation(out: Path, runs: pd.DataFrame, summary: pd.DataFrame) -> list[str]:
    """Commands that run each setting's leaders and baseline again, each at its best rate, into one new report."""
    first = runs.seed.max() + 1
    seeds = ",".join(map(str, range(first, first + FRESH_SEEDS)))
    commands = []
    for _, rows in summary[summary.learned > 0].groupby("setting", sort=False):
        chosen = rows[(rows.variant == rows.baseline) | rows.variant.isin(rows.variant.head(LEADERS))]
        chosen = chosen.sort_values("verdict", key=lambda verdicts: verdicts != "baseline", kind="stable")
        for run in chosen[["setting", "variant", "lr"]].merge(runs).drop_duplicates("variant").itertuples():
            kept = [a for a in run.arguments if not a.lstrip("+").startswith(("seed=", "out=", "report.baseline="))]
            baseline = [f"report.baseline={run.ordering}/{run.norm}"] if run.variant == rows.baseline.iloc[0] else []
            commands.append(shlex.join(["addnorm", *kept, *baseline, f"seed={seeds}", f"out={out / 'confirm'}"]))
    return commands if summary.variant.nunique() > 1 else []

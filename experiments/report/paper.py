"""The table for a paper, in LaTeX and in Markdown: one for each setting, with the recipe as its caption."""

import re
from dataclasses import dataclass

import pandas as pd

from ..analysis.study import Row, grouped
from . import markup
from .answer import number

NUMBERS = ("Loss", "Difference", "95% interval")
WORDS = ("Variant", "Verdict")
ROWS_ON_A_PAGE, NAME_ON_A_LINE = 30, 26


@dataclass
class Table:
    caption: str
    header: list[str]
    rows: dict[str, list[list[str]]]
    """By baseline."""
    cautions: list[str]


def table(rows: list[Row], swept: str, recipe: str, cautions: list[str], places: int) -> Table:
    """For one setting, which has the values in `swept`. A column that would be empty is left out."""
    cells = {name: [_cells(row, places) for row in own] for name, own in grouped(rows, "baseline").items()}
    every = [row for own in cells.values() for row in own]
    header = [column for column in every[0] if any(row[column] for row in every)]
    caption = f"Validation loss{f' with {swept}' if swept else ''}; lower is better. {recipe}"
    shown = {name: [[row[column] for column in header] for row in own] for name, own in cells.items()}
    return Table(caption, header, shown, cautions)


def _cells(row: Row, places: int) -> dict[str, str]:
    spread = "" if pd.isna(row.spread) else f" ± {row.spread:.{places}f}"
    return {
        "Variant": row.variant,
        "Parameters": "" if pd.isna(row.parameters) else f"{row.parameters:,.0f}",
        "Steps": f"{steps:,}" if (steps := row.settings.get("trainer.timed_steps")) else "",
        "Rate": f"{row.lr:g}" if row.lr else "",
        "Loss": number(row.loss, places) + spread,
        "Difference": number(row.difference, places, "+"),
        "95% interval": "" if pd.isna(row.low) else f"[{row.low:+.{places}f}, {row.high:+.{places}f}]",
        "Verdict": _verdict(row),
    }


def _verdict(row: Row) -> str:
    """The loss of a variant that failed is no measure of it, so the table says how many runs did."""
    if row.conclusion == "failed":
        return f"{row.runs - row.errors - row.learned} of {row.runs - row.errors} failed"
    return row.conclusion


def as_markdown(tables: list[Table]) -> bytes:
    lines = []
    for own in tables:
        lines += [markup.markdown(own.caption), ""]
        rule = ["---" if column in WORDS else "---:" for column in own.header]
        for baseline, rows in own.rows.items():
            escaped = [[_markdown_cell(*pair) for pair in zip(own.header, row, strict=True)] for row in rows]
            lines += [f"Against {markup.markdown(baseline)}:", ""]
            lines += [*(f"| {' | '.join(cells)} |" for cells in (own.header, rule, *escaped)), ""]
        lines += [f"Caution: {markup.markdown(caution)}\n" for caution in own.cautions]
    return "\n".join(lines).encode()


def _markdown_cell(column: str, cell: str) -> str:
    return cell if column in NUMBERS else markup.markdown(cell)


def as_latex(tables: list[Table]) -> bytes:
    lines = [r"% \input this file. It needs \usepackage{booktabs}."]
    for own in tables:
        body = []
        for baseline, rows in own.rows.items():
            title = rf"\multicolumn{{{len(own.header)}}}{{@{{}}l}}{{\emph{{Against {markup.latex(baseline)}}}}} \\"
            body.append(f"\\midrule\n{title}")
            body += [_latex_row(own.header, row) for row in rows]
        for start in range(0, len(body), ROWS_ON_A_PAGE):
            caption = "The table before, continued." if start else own.caption
            lines += _latex_float(caption, own.header, body[start : start + ROWS_ON_A_PAGE], own.cautions)
    return "\n".join([*lines, ""]).encode()


def _latex_row(header: list[str], row: list[str]) -> str:
    cells = [
        "$" + cell.replace("±", r"\pm") + "$" if cell and column in NUMBERS else markup.latex(cell)
        for column, cell in zip(header, row, strict=True)
    ]
    if len(row[0]) > NAME_ON_A_LINE:
        cells[0] = (
            r"\parbox[t]{0.28\linewidth}{\raggedright "
            + re.sub(r"(?<=,)|(?=\{\[)", r"\\allowbreak{}", cells[0])
            + r"\strut}"
        )
    return " & ".join(cells) + r" \\"


def _latex_float(caption: str, header: list[str], body: list[str], cautions: list[str]) -> list[str]:
    columns = "".join("l" if column in WORDS else "r" for column in header)
    return [
        r"\begin{table}[htbp]",
        rf"\caption{{{markup.latex(caption)}}}",
        r"\smallskip\noindent\footnotesize\setlength{\tabcolsep}{3pt}%",
        rf"\makebox[\linewidth]{{\begin{{tabular}}{{@{{}}{columns}@{{}}}}",  # A wide one overhangs on both sides.
        r"\toprule",
        " & ".join(map(markup.latex, header)) + r" \\",
        *([] if body[0].startswith(r"\midrule") else [r"\midrule"]),
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        *(rf"\par\smallskip\noindent\emph{{Caution:}} {markup.latex(caution)}" for caution in cautions),
        r"\end{table}",
    ]

"""Splits a user's table into its header and rows, and refuses one in which a run could go missing."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import UserError

SEPARATORS = ",;\t"
MOST_RUNS = 100_000
MOST_TITLE_ROWS = 1_000
NUMBER = re.compile(r"[\s\"]*[-+]?(\d+[.,]?\d*(e[-+]?\d+)?|[.,]\d+|nan|inf)[\s\"]*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]
    """Its lines as the file has them. A cell in quotes may hold line breaks."""


class Table(NamedTuple):
    separator: str
    header: list[str]
    rows: list[Row]


def plain(column: str) -> str:
    return "_".join(unicodedata.normalize("NFC", column).lower().split())


def split(text: str, name: str, needed: list[str]) -> Table:
    """The header is the first row that has the `needed` columns. A title may stand above it."""
    lines, problems = text.split("\n"), []
    for separator in SEPARATORS:
        rows, above = _rows(lines, separator, name), list[Row]()
        try:
            header = _header(rows, needed, above)
        except UserError as problem:  # The separator may be the wrong one.
            problems.append(problem)
            continue
        if header:
            return _table(separator, header, above, rows, name)
    if problems:
        raise problems[0]
    found = set(map(plain, re.split(f'[{SEPARATORS}"\n]', "\n".join(lines[:MOST_TITLE_ROWS]))))
    missing = [column for column in needed if plain(column) not in found] or needed
    raise UserError(
        f"{name} has no header with {', '.join(missing)}. Its first line is {lines[0][:80]!r}. "
        "It needs the columns variant, seed and val_loss, and may have lr, separated by commas, semicolons or tabs. "
        "To give their names in your file: "
        "'report.columns={variant:params.ordering,seed:params.seed,val_loss:metrics.val_loss}'"
    )


def _rows(lines: list[str], separator: str, name: str) -> Iterator[Row]:
    reader, start = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield Row(start + 1, stripped, lines[start : reader.line_num])
            start = reader.line_num
    except csv.Error as error:
        raise UserError(f"{name}, line {start + 1}: {error}. Does a quote open there and never close?") from None


def _header(rows: Iterator[Row], needed: list[str], above: list[Row]) -> Row | None:
    """Reads up to the header, and adds the rows before it to `above`."""
    for row in rows:
        if set(map(plain, needed)) <= set(map(plain, row.cells)):
            return row
        above.append(row)
        if len(above) > MOST_TITLE_ROWS:
            break
    return None


def _table(separator: str, header: Row, above: list[Row], below: Iterator[Row], name: str) -> Table:
    def runs_in(row: Row) -> int:
        """How many of its lines have three cells and two numbers, as a run has."""
        lines = [line.split(separator) for line in row.source]
        return sum(len(cells) > 2 and sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > 1 for cells in lines)

    def check_quotes(row: Row, own_runs: int) -> None:
        if len(row.source) > 1 and runs_in(row) > own_runs:
            raise UserError(
                f"{name}, line {row.line}: a quote opens a cell that takes in the runs up to line "
                f"{row.line + len(row.source) - 1}. Remove that quote, or close it."
            )

    for row in *above, header:
        check_quotes(row, 0)
    if early := [row for row in above if len(row.cells) == len(header.cells) and runs_in(row)]:
        raise UserError(f"{name}, line {early[0].line}: a run stands above the header. Move the header to the top.")
    rows = []
    for row in below:
        check_quotes(row, 1)
        if row.cells != header.cells:  # Files that were joined repeat it.
            rows.append(row)
        if len(rows) > MOST_RUNS:
            raise UserError(f"{name} has more than {MOST_RUNS:,} runs, which is the limit. Keep one row for each run.")
    return Table(separator, list(map(plain, header.cells)), rows)

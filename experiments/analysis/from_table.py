"""`report.runs=FILE`: reads a user's table of runs that were trained elsewhere into a study."""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from pathlib import Path

import pandas as pd

from ..display import some
from ..errors import UserError
from ..store.plan import Plan
from . import baselines, table_rows
from .roles import Values
from .study import Caution, Study, table_of
from .table_rows import Table, plain
from .variants import Variant

NEEDED, OPTIONAL = ["variant", "seed", "val_loss"], ["lr"]
STATUS = re.compile(r"(.*[\W_])?status|(.*\W)?((run|job|trial)_)?state")
FINISHED = {"finished", "completed", "complete", "done", "succeeded", "success", "ok"}
FINISHED |= {"learned", "collapsed", "diverged", ""}  # Those of our own runs.csv, and a cell that says nothing.
RATE_DIGITS = 6  # A rate that went through float32 differs in its eighth.
MOST_CHARACTERS, MOST_VARIANTS = 50_000_000, 5_000
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
Cells = dict[str, str]


def read(
    path: Path, name: str, typed: list[str] | None, columns: Cells | None = None, encoding: str | None = None
) -> Study:
    """`columns` gives the table's own name for any of our columns. `name` stands for the file in errors."""
    theirs = {column: column for column in NEEDED + OPTIONAL} | (columns or {})
    needed = [theirs[column] for column in dict.fromkeys([*NEEDED, *(columns or {})])]
    table = table_rows.split(_text(path, name, encoding), name, needed)
    places = _places(table.header, theirs, name)
    statuses = [
        place for place, own in enumerate(table.header) if STATUS.fullmatch(own) and place not in places.values()
    ]
    said = [_finished_statuses(table, place, name) for place in statuses]
    rows = _runs(table, places, name)
    for row, *own in zip(rows, *said, strict=True):
        if "diverged" in own:  # Whatever loss it had before that is not its result.
            row |= {"status": "diverged", "val_loss": math.nan}
        elif "collapsed" in own and row["status"] == "learned":
            row["status"] = "collapsed"
    if not any(row["status"] == "learned" for row in rows):
        raise UserError(f"{name} holds no run with a finite val_loss, or none that learned.")
    variants = {Variant.named(row["variant"]): row["variant"] for row in rows}
    if len(variants) > MOST_VARIANTS:
        raise UserError(f"{name} has {len(variants):,} variants, and the limit is {MOST_VARIANTS:,}.")

    named_pre = sorted(own for own in variants.values() if own.lower() == "pre")[-1:]
    chosen = [variants[own] for own in baselines.choose(typed or named_pre, list(variants), Plan())]
    runs = table_of(rows).sort_values(["variant", "lr", "seed"], ignore_index=True)
    ignored = [own for place, own in enumerate(table.header) if own and place not in (*places.values(), *statuses)]
    return Study(runs, chosen, str(path), doubts=list(_doubts(runs, ignored, path)), elsewhere=True)


def _finished_statuses(table: Table, place: int, name: str) -> list[str]:
    """A tracker's export also lists the runs that crashed or are still running, each with its latest loss."""
    statuses = {row.line: row.cells[place] if place < len(row.cells) else "" for row in table.rows}
    if lines := [f"line {line} ({own})" for line, own in statuses.items() if own.lower() not in FINISHED]:
        raise UserError(
            f"{name} has runs whose {table.header[place]} is not 'finished', so their loss is not final: "
            f"{some(lines, shown=10)}. Delete those rows. If such a run diverged, write diverged. "
            "If that column means something else, rename it."
        )
    return [own.lower() for own in statuses.values()]


def _doubts(runs: pd.DataFrame, ignored: list[str], path: Path) -> Iterator[Caution]:
    if ignored:
        matter = f"These columns are ignored, so runs that differ in them are pooled: {some(ignored)}."
        yield Caution(matter, "To take one as the rate, or likewise as the variant: 'report.columns={lr:COLUMN}'")
    counts = runs.variant.value_counts(sort=False)
    spellings = counts.index.map(lambda name: unicodedata.normalize("NFKC", name).casefold().strip(".,"))
    if doubtful := list(counts.index[(counts == 1) | spellings.duplicated(keep=False)]):
        matter = f"These variants have one run, or nearly the name of another: {some(doubtful)}."
        again = shlex.quote(f"report.runs={path}")
        yield Caution(
            matter, f"If one is a misspelt name or a row of totals, correct it and read the file again: {again}"
        )


def _text(path: Path, name: str, encoding: str | None) -> str:
    try:
        with path.open(encoding=encoding or "utf-8") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except UnicodeError:
        raise UserError(
            f"{name} is not {encoding or 'UTF-8'} text. Save it as CSV, or name its encoding, such as "
            "report.encoding=utf-16 or report.encoding=cp1252."
        ) from None
    except LookupError:
        raise UserError(f"report.encoding={encoding} is no encoding that Python knows.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    if len(text) > MOST_CHARACTERS:
        raise UserError(
            f"{name} has more than {MOST_CHARACTERS:,} characters, which is the limit. Keep one row for each run, and "
            "only the columns variant, seed, val_loss and lr."
        )
    return unicodedata.normalize("NFC", text).removeprefix("\ufeff")


def _places(header: list[str], theirs: Cells, name: str) -> dict[str, int]:
    if twice := [own for own in theirs.values() if header.count(plain(own)) > 1]:
        raise UserError(f"{name} has two columns named {twice[0]}.")
    return {column: header.index(plain(own)) for column, own in theirs.items() if plain(own) in header}


def _runs(table: Table, places: dict[str, int], name: str) -> list[Values]:
    numbers = {
        column: [row.cells[place] for row in table.rows if place < len(row.cells)]
        for column, place in places.items()
        if column != "variant"
    }
    decimal_marks = {column: _decimal_marks(column, numbers, table.separator) for column in numbers}
    # A comma in a loss splits it, and its second half may fill a column that nobody reads.
    may_hide = places["val_loss"] + 1 not in places.values() and not any("." in loss for loss in numbers["val_loss"])
    runs: list[Values] = []
    first_lines: dict[tuple[str, int, float], int] = {}
    for line, cells, _ in table.rows:
        try:
            _check_width(cells, len(table.header), places)
            if table.separator == "," and (len(cells) != len(table.header) or may_hide):
                _check_for_a_split_loss(cells[places["val_loss"] :][:2])
            runs.append(run := _run({column: cells[place] for column, place in places.items()}, decimal_marks, table))
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}") from None
        if (first := first_lines.setdefault((run["variant"], run["seed"], run["lr"]), line)) != line:
            raise UserError(
                f"{name}, lines {first} and {line}: {run['variant']} has seed {run['seed']} twice at one rate. "
                "Keep one final loss for each run, and give different settings different variant names."
            )
    total = math.fsum(run["val_loss"] for run in runs)
    for run, line in zip(runs, first_lines.values(), strict=True):
        if len(runs) > 4 and math.isclose(2 * run["val_loss"], total, rel_tol=1e-3):
            raise UserError(
                f"{name}, line {line}: its val_loss is the sum of all the others. Delete the row of totals."
            )
    return runs


def _check_width(cells: list[str], width: int, places: dict[str, int]) -> None:
    if any(cells[width:]):
        raise ValueError(f"it has {len(cells)} cells for {width} columns. Is a comma in a number or a name?")
    if short := [column for column, place in places.items() if place >= len(cells)]:
        raise ValueError(f"it ends before its {short[0]}. Is a cell missing, or a quote not closed?")


def _check_for_a_split_loss(loss_and_next: list[str]) -> None:
    if loss_and_next[0].isdigit() and re.fullmatch(r"\d+,\d+(\.\d+)?", joined := ",".join(loss_and_next)):
        raise ValueError(f"val_loss may be {loss_and_next[0]} or {joined}. Write it with a point, like 2.31 or 2.0.")


def _decimal_marks(column: str, numbers: dict[str, list[str]], separator: str) -> set[str]:
    """Which of 1,050 and 1.050 are a little over 1 in this column, and not over a thousand."""

    def proven(cells: list[str]) -> set[str]:
        return {mark for cell in cells if not MAY_BE_THOUSANDS.fullmatch(cell) for mark in ".," if mark in cell}

    if separator == ",":
        return {"."}
    if own := proven(numbers[column]):
        return own
    if any(re.fullmatch(r"[-+]?\d{3,}", cell) for cell in numbers[column]):
        return set()
    # Spreadsheets write semicolons where the comma is the decimal mark.
    elsewhere = proven([cell for cells in numbers.values() for cell in cells])
    return elsewhere or ({".", ","} if separator == ";" else {"."})


def _run(cells: Cells, decimal_marks: dict[str, set[str]], table: Table) -> Values:
    def number(column: str) -> Decimal:
        cell = cells[column]
        if (grouped := MAY_BE_THOUSANDS.fullmatch(cell)) and grouped[1] not in decimal_marks[column]:
            small, large = cell.replace(",", "."), cell.replace(grouped[1], "")
            raise ValueError(f"{column} is {cell!r}, which may mean {small} or {large}. Write {small}0 or {large}.")
        try:
            return Decimal(cell if table.separator == "," else cell.replace(",", "."))
        except InvalidOperation:
            advice = "Write it like 2.31 or 1e-3."
            if column == "val_loss":
                advice = "Write it like 2.31, write nan if the run diverged, or delete the row if it has not finished."
            raise ValueError(f"{column} is {cell!r}, not a number. {advice}") from None

    if not cells["variant"]:
        raise ValueError("its variant is empty.")
    seed, loss, rate = number("seed"), float(number("val_loss")), float(number("lr")) if "lr" in cells else 0.0
    if not math.isfinite(seed) or seed != int(seed):
        raise ValueError(f"seed is {cells['seed']!r}, not a whole number.")
    if "lr" in cells and not 0 < rate < math.inf:
        raise ValueError(f"lr is {cells['lr']!r}, but a rate is a positive number.")
    return {
        "variant": " ".join(cells["variant"].split()),
        "seed": int(seed),
        "lr": float(f"{rate:.{RATE_DIGITS}g}"),
        "val_loss": loss if math.isfinite(loss) else math.nan,
        "status": "learned" if math.isfinite(loss) else "diverged",
    }

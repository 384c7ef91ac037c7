"""`report.runs=FILE`: reads a user's table of runs that were trained elsewhere into a study."""

import math
import re
import unicodedata
from decimal import Decimal, InvalidOperation
from pathlib import Path

from ..errors import UserError
from ..store.plan import Plan
from . import table_rows
from .records import RunRecord
from .study import Study, TableFacts
from .table_rows import Table, plain
from .variants import Variant, choose_baseline

NEEDED, OPTIONAL = ["variant", "seed", "val_loss"], ["lr"]
PUBLISHED = "ordering norm depth lr seed status val_loss initial_loss seconds error variant setting stage parameters"
RATE_DIGITS = 6  # A rate that went through float32 differs in its eighth.
MOST_CHARACTERS, MOST_VARIANTS = 50_000_000, 5_000
MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
Cells = dict[str, str]


def read(
    path: Path, name: str, baselines: list[str] | None, columns: Cells | None = None, encoding: str | None = None
) -> Study:
    """`columns` gives the table's own name for any of our columns. `name` stands for the file in errors."""
    theirs = {column: column for column in NEEDED + OPTIONAL} | (columns or {})
    needed = [theirs[column] for column in dict.fromkeys([*NEEDED, *(columns or {})])]
    table = table_rows.split(_text(path, name, encoding), name, needed)
    places = _places(table.header, theirs, name)
    runs = _runs(table, places, name)
    if not any(run.status == "learned" for run in runs.values()):
        raise UserError(f"{name} holds no run with a finite val_loss.")
    variants = {Variant.named(run.variant): run.variant for run in runs.values()}
    if len(variants) > MOST_VARIANTS:
        raise UserError(f"{name} has {len(variants):,} variants, and the limit is {MOST_VARIANTS:,}.")

    named_pre = [own for own in variants.values() if own.lower() == "pre"]
    wanted = baselines or [max(named_pre, default="")]
    chosen, *further = dict.fromkeys(choose_baseline(own, list(variants), Plan()) for own in wanted)
    is_plainly_pre = named_pre or [own for own in variants if own.ordering == "pre"] == [chosen]
    facts = TableFacts(
        ignored_columns=[own for place, own in enumerate(table.header) if own and place not in places.values()],
        diverged_lines=[line for line, run in runs.items() if run.status == "diverged"],
        has_guessed_baseline=not baselines and not is_plainly_pre,
    )
    in_order = sorted(runs.values(), key=lambda run: (run.variant, run.lr, run.seed))
    return Study(in_order, variants[chosen], [variants[own] for own in further], source=str(path), table=facts)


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


def _runs(table: Table, places: dict[str, int], name: str) -> dict[int, RunRecord]:
    """By line."""
    numbers = {
        column: [row.cells[place] for row in table.rows if place < len(row.cells)]
        for column, place in places.items()
        if column != "variant"
    }
    decimal_marks = {column: _decimal_marks(column, numbers, table.separator) for column in numbers}
    # A comma in a loss splits it, and its second half may fill a column that nobody reads.
    may_hide = places["val_loss"] + 1 not in places.values() and not any("." in loss for loss in numbers["val_loss"])
    runs: dict[int, RunRecord] = {}
    first_lines: dict[tuple[str, int, float], int] = {}
    for line, cells, _ in table.rows:
        try:
            _check_width(cells, len(table.header), places)
            if table.separator == "," and (len(cells) != len(table.header) or may_hide):
                _check_for_a_split_loss(cells[places["val_loss"] :][:2])
            run = runs[line] = _run({column: cells[place] for column, place in places.items()}, decimal_marks, table)
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}") from None
        if (first := first_lines.setdefault((run.variant, run.seed, run.lr), line)) != line:
            raise UserError(
                f"{name}, lines {first} and {line}: {run.variant} has seed {run.seed} twice at one rate. "
                "Keep one final loss for each run, and give different settings different variant names."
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


def _run(cells: Cells, decimal_marks: dict[str, set[str]], table: Table) -> RunRecord:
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
    run = RunRecord(
        variant=" ".join(cells["variant"].split()),
        seed=int(seed),
        lr=float(f"{rate:.{RATE_DIGITS}g}"),
        val_loss=loss if math.isfinite(loss) else math.nan,
        status="learned" if math.isfinite(loss) else "diverged",
    )
    run.columns = {column: getattr(run, column, None) for column in PUBLISHED.split()} | {"stage": "test"}
    return run

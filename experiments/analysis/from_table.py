"""`report.runs=FILE`: reads a user's table of runs that were trained elsewhere into a study."""

import csv
import io
import math
import re
import unicodedata
from decimal import Decimal, InvalidOperation
from pathlib import Path

import pandas as pd

from ..errors import UserError
from ..store.plan import Plan
from .records import RunRecord
from .study import Study, TableFacts
from .variants import Variant, choose_baseline

NEEDED, OPTIONAL = ["variant", "seed", "val_loss"], ["lr"]
SEPARATORS = ",;\t"
PUBLISHED = "ordering norm depth lr seed status val_loss initial_loss seconds error variant setting stage parameters"
RATE_DIGITS = 6  # A rate that went through float32 differs in its eighth.
Cells = dict[str, str]


def read(
    path: Path, name: str, baselines: list[str] | None, columns: Cells | None = None, encoding: str | None = None
) -> Study:
    """`columns` gives the table's own name for any of our columns. `name` stands for the file in errors."""
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding=encoding or "utf-8")).removeprefix("\ufeff")
    except UnicodeError:
        raise UserError(
            f"{name} is not {encoding or 'UTF-8'} text. Name its encoding, such as report.encoding=utf-16 or "
            "report.encoding=cp1252."
        ) from None
    except LookupError:
        raise UserError(f"report.encoding={encoding} is no encoding that Python knows.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    theirs = {column: column for column in NEEDED + OPTIONAL} | (columns or {})
    needed = [theirs[column] for column in dict.fromkeys([*NEEDED, *(columns or {})])]
    separator, header, lines = _rows(text, name, needed)
    places = _places(header, theirs, name)

    runs: dict[int, RunRecord] = {}
    first_lines: dict[tuple[str, int, float], int] = {}
    missing = _missing_values({cell for _, cells in lines for cell in cells})
    for line, cells in lines:
        try:
            run = runs[line] = _run(_by_column(cells, len(header), places), separator, missing)
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}") from None
        if (first := first_lines.setdefault((run.variant, run.seed, run.lr), line)) != line:
            raise UserError(
                f"{name}, lines {first} and {line}: {run.variant} has seed {run.seed} twice at one rate. "
                "Keep one final loss for each run, and give different settings different variant names."
            )
    if not any(run.status == "learned" for run in runs.values()):
        raise UserError(f"{name} holds no run with a finite val_loss.")

    variants = {Variant.named(run.variant): run.variant for run in runs.values()}
    named_pre = [own for own in variants.values() if own.lower() == "pre"]
    wanted = baselines or [max(named_pre, default="")]
    chosen, *further = dict.fromkeys(choose_baseline(name, list(variants), Plan()) for name in wanted)
    facts = TableFacts(
        ignored_columns=[column for place, column in enumerate(header) if column and place not in places.values()],
        diverged_lines=[line for line, run in runs.items() if run.status == "diverged"],
        has_guessed_baseline=not baselines and chosen.ordering.lower() != "pre",
    )
    in_order = sorted(runs.values(), key=lambda run: (run.variant, run.lr, run.seed))
    return Study(in_order, variants[chosen], [variants[own] for own in further], source=str(path), table=facts)


def _plain(column: str) -> str:
    return unicodedata.normalize("NFC", column).lower().replace(" ", "_")


def _rows(text: str, name: str, needed: list[str]) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The separator, the header, and the rows below it with their line numbers. A title may stand above."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise UserError(f"{name} is not a CSV file ({error}).") from None
        for place, (_, cells) in enumerate(rows):
            header = list(map(_plain, cells))
            if set(map(_plain, needed)) <= set(header):
                return separator, header, [(line, row) for line, row in rows[place + 1 :] if any(row)]
    found = set(re.split(f'[{SEPARATORS}"\n]', _plain(text)))
    missing = [column for column in needed if _plain(column) not in found] or needed
    raise UserError(
        f"{name} has no header with {', '.join(missing)}. Its first line is {text.partition(chr(10))[0][:80]!r}. "
        "It needs the columns variant, seed and val_loss, and may have lr. To give their names in your file: "
        "'report.columns={variant:params.ordering,seed:params.seed,val_loss:metrics.val_loss}'"
    )


def _places(header: list[str], theirs: Cells, name: str) -> dict[str, int]:
    if twice := [own for own in theirs.values() if header.count(_plain(own)) > 1]:
        raise UserError(f"{name} has two columns named {twice[0]}.")
    return {column: header.index(_plain(own)) for column, own in theirs.items() if _plain(own) in header}


def _by_column(cells: list[str], width: int, places: dict[str, int]) -> Cells:
    if any(cells[width:]):
        raise ValueError(f"it has {len(cells)} cells for {width} columns. Is a comma in a number or a name?")
    if short := [column for column, place in places.items() if place >= len(cells)]:
        raise ValueError(f"it ends before its {short[0]}.")
    return {column: cells[place] for column, place in places.items()}


def _missing_values(cells: set[str]) -> set[str]:
    """Those that pandas reads as a missing value, such as NA, null and #N/A."""
    spellings = pd.Series(list(cells), dtype=object)
    parsed = pd.read_csv(io.StringIO(spellings.to_csv()), dtype=str).iloc[:, 1]
    return set(spellings[parsed.isna()])


def _run(cells: Cells, separator: str, missing: set[str]) -> RunRecord:
    def number(column: str) -> Decimal:
        """Spreadsheets that write decimal commas separate their cells with something else."""
        try:
            return Decimal(cells[column] if separator == "," else cells[column].replace(",", "."))
        except InvalidOperation:
            if cells[column] in missing:
                return Decimal("nan")
            raise ValueError(f"{column} is {cells[column]!r}, not a number. Write it like 2.31 or 1e-3.") from None

    if not cells["variant"]:
        raise ValueError("its variant is empty.")
    seed, loss, rate = number("seed"), float(number("val_loss")), float(number("lr")) if "lr" in cells else 0.0
    if not math.isfinite(seed) or seed != int(seed):
        raise ValueError(f"seed is {cells['seed']!r}, not a whole number.")
    if "lr" in cells and not 0 < rate < math.inf:
        raise ValueError(f"lr is {cells['lr']!r}, but a rate is a positive number.")
    run = RunRecord(
        variant=cells["variant"],
        seed=int(seed),
        lr=float(f"{rate:.{RATE_DIGITS}g}"),
        val_loss=loss if math.isfinite(loss) else math.nan,
        status="learned" if math.isfinite(loss) else "diverged",
    )
    run.columns = {column: getattr(run, column, None) for column in PUBLISHED.split()} | {"stage": "test"}
    return run

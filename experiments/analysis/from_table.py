"""`report.runs=FILE`: reads a user's table of runs that were trained elsewhere into a study."""

import csv
import io
import math
import re
import unicodedata
from pathlib import Path
from typing import Any

import pandas as pd

from ..display import some
from ..errors import UserError
from .study import UNPUBLISHED, Study
from .variants import Variant, choose_baseline

NEEDED, OPTIONAL = ["variant", "seed", "val_loss"], ["lr"]
SEPARATORS = ",;\t"


def read(path: Path, name: str, baseline: str | None) -> Study:
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    separator, header, lines = _rows(text, name)

    rows: list[dict[str, Any]] = []
    first_lines: dict[tuple[Any, ...], int] = {}
    for line, cells in lines:
        try:
            row = _run(header, cells, separator)
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}") from None
        first = first_lines.setdefault((row["variant"], row["seed"], row["lr"]), line)
        if first != line:
            raise UserError(
                f"{name}, lines {first} and {line}: {row['variant']} has seed {row['seed']} twice at one rate. "
                "Keep one final loss for each run, and give different settings different variant names."
            )
        rows.append(row | {"line": line})
    if not any(row["status"] == "learned" for row in rows):
        raise UserError(f"{name} holds no run with a finite val_loss.")

    variants = {Variant.named(row["variant"]): row["variant"] for row in rows}
    runs = _as_runs(rows)
    notes = []
    if ignored := [column for column in header if column and column not in NEEDED + OPTIONAL]:
        notes.append(f"These columns are ignored, so runs that differ in them are pooled: {some(ignored)}.")
    if lone := list(runs.variant.drop_duplicates(keep=False)):
        notes.append(f"These variants have one run. Is it a misspelt name or a row of totals? {some(lone)}.")
    if diverged := [f"line {row['line']}" for row in rows if row["status"] == "diverged"]:
        notes.append(
            f"{len(diverged)} of {len(runs)} runs have no finite loss ({some(diverged)}). Each counts as diverged, and "
            "scores 1 above the table's worst. Delete the row of a run that is only unfinished."
        )
    named_pre = [own for own in variants.values() if own.lower() == "pre"]
    chosen = choose_baseline(baseline or max(named_pre, default=None), list(variants))
    if not baseline and chosen.ordering.lower() != "pre":
        notes.append(f"The baseline is {variants[chosen]}, which sorts first. report.baseline= chooses another.")
    return Study(runs, variants[chosen], notes=notes, elsewhere=True)


def _rows(text: str, name: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The separator, the header, and the rows below it with their line numbers. A title may stand above."""
    for separator in SEPARATORS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise UserError(f"{name} is not a CSV file ({error}).") from None
        for place, (_, cells) in enumerate(rows):
            header = [cell.lower().replace(" ", "_") for cell in cells]
            if set(NEEDED) <= set(header):
                if twice := [column for column in NEEDED + OPTIONAL if header.count(column) > 1]:
                    raise UserError(f"{name} has two columns named {twice[0]}.")
                return separator, header, [(line, row) for line, row in rows[place + 1 :] if any(row)]
    missing = [column for column in NEEDED if column not in text.lower()] or NEEDED
    raise UserError(
        f"{name} has no header with {', '.join(missing)}. It needs the columns variant, seed and val_loss, "
        f"and may have lr. Its first line is {text.partition(chr(10))[0][:80]!r}."
    )


def _run(header: list[str], cells: list[str], separator: str) -> dict[str, Any]:
    if any(cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells for {len(header)} columns. Is a comma in a number or a name?")
    row = dict(zip(header, cells, strict=False))
    if short := [column for column in NEEDED + OPTIONAL if column in header and column not in row]:
        raise ValueError(f"it ends before its {short[0]}.")
    if not row["variant"]:
        raise ValueError("its variant is empty.")
    if not (seed := re.fullmatch(r"(-?\d+)([.,]00?)?", row["seed"])):
        raise ValueError(f"seed is {row['seed']!r}, not a whole number.")
    loss = _number("val_loss", row["val_loss"] or "nan", separator)
    rate = _number("lr", row["lr"], separator) if "lr" in row else 0.0
    if "lr" in row and not 0 < rate < math.inf:
        raise ValueError(f"lr is {row['lr']!r}, but a rate is a positive number.")
    return {
        "variant": row["variant"],
        "seed": int(seed[1]),
        "lr": rate,
        "val_loss": loss if math.isfinite(loss) else math.nan,
        "status": "learned" if math.isfinite(loss) else "diverged",
    }


def _number(column: str, cell: str, separator: str) -> float:
    """Spreadsheets that write decimal commas separate their cells with something else."""
    try:
        return float(cell if separator == "," else cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{column} is {cell!r}, not a number. Write it like 2.31 or 1e-3, or nan.") from None


def _as_runs(rows: list[dict[str, Any]]) -> pd.DataFrame:
    published = ["ordering", "norm", "depth", "lr", "seed", "status", "val_loss", "initial_loss", "seconds", "error"]
    columns = [*published, "variant", "setting", "stage", "parameters", *UNPUBLISHED]
    runs = pd.DataFrame(rows, columns=columns).assign(setting="", stage="test", role="test")
    for column in "setting_values", "variant_values", "versions", "tables":
        runs[column] = [{}] * len(runs)
    return runs.sort_values(["variant", "lr", "seed"], ignore_index=True)

"""All that a report is made from: one table with a row for each run, and what holds for the whole of it.

A *variant* is what is compared: an ordering with a norm, and the values of the keys in `report.across`.
A *setting* is everything else but the seed and what a pilot tunes: the depth, the text and so on.
"""

from dataclasses import dataclass, field
from functools import cached_property
from math import nan
from typing import Any, NamedTuple

import pandas as pd

from ..store.plan import Plan, TextFacts
from .roles import Values, varying_keys

Row = Any
"""A row of the runs or of their summary, as `itertuples` gives it."""
# Beside `variant`, `seed`, `status` and `val_loss`, each column with the value that means "unknown" or "none".
COLUMNS: dict[str, Any] = {
    "setting": "",
    "stage": "test",
    "lr": 0.0,
    "initial_loss": nan,
    "frequency_loss": nan,
    "seconds": nan,
    "parameters": nan,
    "muon_share": nan,
    "error": "",
    "search": "",  # The name of its pilot.
    "chosen_lr": nan,  # The rate that the pilot chose.
    "choice": "",  # Its values of the keys in `compare.tune`.
    "is_passed_over": False,  # Whether the pilot chose other values of those keys, or none yet.
    "is_yardstick": False,
    "one_block": "",  # For a baseline, the search of its yardstick.
    "settings": {},  # All of them, by dotted key.
    "setting_values": {},  # Those that tell its setting from the others.
    "variant_values": {},
    "arguments": [],  # The overrides that made it.
    "versions": {},
    "tables": {},  # Its metrics and diagnostics, by file name.
}


class Caution(NamedTuple):
    matter: str
    remedy: str
    """It ends in something to type."""

    def __str__(self) -> str:
        return f"{self.matter} {self.remedy}"


def table_of(rows: list[Values]) -> pd.DataFrame:
    table = pd.DataFrame([COLUMNS | {name: own for name, own in row.items() if own is not None} for row in rows])
    return table.reindex(columns=list(dict.fromkeys([*table, "val_loss"])))


@dataclass
class Study:
    runs: pd.DataFrame
    baselines: list[str]
    source: str = ""
    """The sweep's folder or the user's table, as it was typed."""
    plan: Plan = field(default_factory=Plan)
    texts: dict[str, TextFacts] = field(default_factory=dict)
    """By setting, where its data could be read."""
    gaps: list[Caution] = field(default_factory=list)
    """What its reader found missing."""
    doubts: list[Caution] = field(default_factory=list)
    """What its reader found that could overturn any verdict."""
    elsewhere: bool = False
    """Whether the runs come from a user's table."""

    @cached_property
    def searched(self) -> pd.DataFrame:
        return self.runs[~self.runs.is_yardstick]

    @cached_property
    def compared(self) -> pd.DataFrame:
        return self.searched[~self.searched.is_passed_over]

    @cached_property
    def settings(self) -> dict[str, Values]:
        """Each setting's values of the keys in which the settings differ."""
        values = dict(zip(self.searched.setting, self.searched.setting_values, strict=True))
        keys = varying_keys(list(values.values()))
        return {setting: {key: own[key] for key in keys} for setting, own in values.items()}


def grouped(table: pd.DataFrame | list[Row], column: str) -> dict[Any, list[Row]]:
    """The rows by their value in that column, in the table's order."""
    groups: dict[Any, list[Row]] = {}
    for row in table.itertuples() if isinstance(table, pd.DataFrame) else table:
        groups.setdefault(getattr(row, column), []).append(row)
    return groups

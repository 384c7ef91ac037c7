"""The two records that a report is made of: one for each run, and one for each variant in each setting.

A *variant* is what is compared: an ordering with a norm, and the values of the keys in `report.across`.
A *setting* is everything else but the seed and what a pilot tunes: the depth, the text and so on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any, Literal

import numpy as np
import pandas as pd

from ..store.plan import Stage
from ..store.runs import Status

Conclusion = Literal["baseline", "better", "worse", "equal", "undecided", "failed", "untested"]
Values = dict[str, Any]
"""Settings by their dotted keys."""


@dataclass(kw_only=True)
class RunRecord:
    """A number that is unknown is NaN."""

    variant: str
    seed: int
    status: Status
    val_loss: float
    setting: str = ""
    lr: float = 0.0
    """0 in a user's table that gives no rates."""
    initial_loss: float = nan
    frequency_loss: float = nan
    seconds: float = nan
    parameters: int | None = None
    muon_share: float | None = None
    max_steps: int = 0
    error: str | None = None

    role: Stage = "test"
    chosen_lr: float = nan
    """The rate that the variant's pilot chose, if it had one."""
    choice: str = ""
    """Its values of the keys in `compare.tune`."""
    is_passed_over: bool = False
    """Whether the pilot has chosen other values of those keys, or none yet."""
    is_yardstick: bool = False
    search: str = ""
    """Names the pilot that it belongs to."""
    one_block: str | None = None
    """For a baseline, the `search` of its yardstick."""

    arguments: list[str] = field(default_factory=list)
    """The overrides that made the run."""
    settings: Values = field(default_factory=dict)
    """All of them, as it was trained."""
    setting_values: Values = field(default_factory=dict)
    variant_values: Values = field(default_factory=dict)
    text_key: str = ""
    text_name: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    tables: dict[str, np.ndarray] = field(default_factory=dict)
    """Its metrics and diagnostics, by file name."""
    columns: Values = field(default_factory=dict)
    """Its row of runs.csv."""


def frame(runs: Sequence[RunRecord]) -> pd.DataFrame:
    """What the statistics need of these runs. A row's index is the run's place."""
    names = ["setting", "variant", "lr", "seed", "status", "val_loss", "initial_loss", "role", "chosen_lr"]
    table = pd.DataFrame([[getattr(run, name) for name in names] for run in runs], columns=names)
    return table.astype(dict.fromkeys(["lr", "val_loss", "initial_loss", "chosen_lr"], float))


@dataclass(kw_only=True)
class SummaryRow:
    """One variant at its best rate, against the baseline. docs/report.md gives each column's method."""

    setting: str
    variant: str
    lr: float
    learned: int
    runs: int
    loss: float
    spread: float
    sensitivity: float
    rates: int
    at_edge: bool
    baseline: str
    difference: float
    low: float
    high: float
    p: float
    detectable: float
    conclusion: Conclusion = "untested"
    seeds_needed: int | None = None
    cliff: bool = False
    lowest_lr: float = nan
    highest_lr: float = nan
    parameters: int | None = None
    seconds: float = nan

    # summary.csv ends here.
    pairs: float
    """How many seeds it shares with the baseline."""
    errors: int
    baseline_place: int
    why_untested: str | None
    lowest_tried: float = nan
    highest_tried: float = nan
    example: RunRecord
    """One of its tested runs."""
    further: list["SummaryRow"] = field(default_factory=list)
    """The same variant against each further baseline. Two baselines are compared once, against the earlier."""

    @property
    def is_tested(self) -> bool:
        return pd.notna(self.p)

    @property
    def is_tuned(self) -> bool:
        return pd.notna(self.example.chosen_lr)


def by_setting(rows: Sequence[SummaryRow]) -> dict[str, list[SummaryRow]]:
    grouped: dict[str, list[SummaryRow]] = {}
    for row in rows:
        grouped.setdefault(row.setting, []).append(row)
    return grouped


def every_comparison(rows: Sequence[SummaryRow]) -> list[SummaryRow]:
    return [own for row in rows for own in (row, *row.further)]


def by_baseline(rows: Sequence[SummaryRow]) -> dict[str, list[SummaryRow]]:
    """One setting's rows against each of its baselines, in the order in which those were given."""
    grouped: dict[str, list[SummaryRow]] = {}
    for row in sorted(every_comparison(rows), key=lambda row: row.baseline_place):
        grouped.setdefault(row.baseline, []).append(row)
    return grouped

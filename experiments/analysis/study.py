"""All that a report is made from.

A *variant* is an ordering with a norm. A *setting* is everything else but seed and rate: depth, text and so on.
"""

from dataclasses import dataclass, field

import pandas as pd

from ..errors import UserError
from ..store.plan import Plan, TextFacts

UNPUBLISHED = [
    "arguments",  # The overrides that made the run.
    "chosen_lr",  # The rate that the variant's pilot chose, if it had one.
    "one_block",  # For a baseline, the `tuning` of its yardstick.
    "role",  # `pilot` or `test`, also for a yardstick.
    "setting_values",  # What `setting` says, by key.
    "tables",  # The run's metrics and diagnostics.
    "text_key",
    "text_name",
    "tuning",
    "variant_values",  # The ordering, the norm, and those of their arguments that were swept.
    "versions",
]
"""The columns of `Study.runs` that runs.csv leaves out."""


@dataclass
class Study:
    runs: pd.DataFrame
    baseline: str
    plan: Plan = field(default_factory=Plan)
    texts: dict[str, TextFacts | None] = field(default_factory=dict)
    """By `text_key`. None where the data could not be read again."""
    unread: list[UserError] = field(default_factory=list)
    unfinished: int = 0
    notes: list[str] = field(default_factory=list)
    """Cautions that only the reader of the runs could know."""
    elsewhere: bool = False
    """Whether the runs come from a user's table."""

    @property
    def compared(self) -> pd.DataFrame:
        return self.runs[self.runs.stage != "yardstick"]

    @property
    def has_rates(self) -> bool:
        """A user's table may give none. Its runs then all have the rate 0."""
        return bool((self.runs.lr > 0).any())

"""All that a report is made from."""

from dataclasses import dataclass, field
from functools import cached_property

from ..errors import UserError
from ..store.plan import Plan, TextFacts
from . import statistics
from .records import RunRecord, Values, frame
from .roles import varying_keys


@dataclass
class TableFacts:
    """What only the reader of a user's table could notice."""

    ignored_columns: list[str]
    diverged_lines: list[int]
    has_guessed_baseline: bool


@dataclass
class Study:
    runs: list[RunRecord]
    baseline: str
    further_baselines: list[str] = field(default_factory=list)
    source: str = ""
    """The sweep's folder or the user's table, as it was typed."""
    across: list[str] = field(default_factory=list)
    plan: Plan = field(default_factory=Plan)
    texts: dict[str, TextFacts | None] = field(default_factory=dict)
    """By `text_key`. None where the data could not be read again."""
    unread: list[UserError] = field(default_factory=list)
    unfinished: int = 0
    has_lost_pilots: bool = False
    table: TableFacts | None = None

    @property
    def elsewhere(self) -> bool:
        """Whether the runs come from a user's table."""
        return self.table is not None

    @cached_property
    def searched(self) -> list[RunRecord]:
        return [run for run in self.runs if not run.is_yardstick]

    @cached_property
    def compared(self) -> list[RunRecord]:
        return [run for run in self.searched if not run.is_passed_over]

    @cached_property
    def settings(self) -> dict[str, Values]:
        """Each setting's values of the keys in which the settings differ."""
        values = {run.setting: run.setting_values for run in self.searched}
        keys = varying_keys(list(values.values()))
        return {setting: {key: own[key] for key in keys} for setting, own in values.items()}

    @cached_property
    def with_one_block(self) -> dict[str, RunRecord]:
        """By setting, a run of the variant that was also tested with one block. That may be an earlier baseline."""
        shallow = {run.search for run in tested(self.runs) if run.status != "failed" and not run.is_passed_over}
        found: dict[str, RunRecord] = {}
        for run in self.searched:
            if run.one_block in shallow and (run.variant == self.baseline or run.setting not in found):
                found[run.setting] = run
        return found

    @property
    def has_rates(self) -> bool:
        return any(run.lr for run in self.runs)


def tested(runs: list[RunRecord]) -> list[RunRecord]:
    return [runs[place] for place in statistics.tested_runs(frame(runs)).index]

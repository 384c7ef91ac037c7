"""`sweep.json`: what the commands run in a folder set out to do."""

from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel

from ..errors import Damaged
from . import files
from .migrations import upgraded_plan

Stage = Literal["pilot", "test"]


class TextFacts(BaseModel):
    """What was measured on the data itself."""

    repeated_share: float
    count_losses: dict[str, float]


class Tuning(BaseModel):
    """The pilot of one variant in one setting."""

    lr: float | None = None
    """The rate that it chose."""
    yardstick: bool = False
    """Whether it runs only to be set beside the others."""
    one_block: str | None = None
    """For a baseline, the name of its search with one block."""
    choice: dict[str, Any] = {}
    """Its values of the keys in `compare.tune`."""
    search: str | None = None
    """Shared with the tunings of those keys' other values. Without such keys, a search is named like its tuning."""


class Plan(BaseModel):
    commands: list[str] = []
    runs: list[str] = []
    """Their folders, relative to the sweep's."""
    variants: list[tuple[str, str]] = []
    """Each ordering and norm by name, in the order in which they were first listed."""
    baselines: list[str] = []
    """They stay until a command gives `report.baseline`."""
    margin: float | None = None
    across: list[str] | None = None
    first_values: dict[str, Any] = {}
    """The value that each swept key was given first."""
    texts: dict[str, TextFacts] = {}
    tunings: dict[str, Tuning] = {}
    """By `names.tuning_name`."""
    chosen: dict[str, str] = {}
    """By search, the tuning that it chose."""
    stages: dict[str, Stage] = {}
    """By the run's name."""

    def searches(self) -> dict[str, dict[str, Tuning]]:
        """The tunings of each search that has tuned keys, by name."""
        found: dict[str, dict[str, Tuning]] = {}
        for name, tuning in self.tunings.items():
            if tuning.search:
                found.setdefault(tuning.search, {})[name] = tuning
        return found


def read_plan(out: Path) -> Plan:
    path = out / "sweep.json"
    if not path.exists():
        return Plan()
    try:
        values = upgraded_plan(files.read_json(path))
    except (TypeError, ValueError, LookupError):
        raise Damaged(path, "its variants are not pairs of names") from None
    return files.as_record(Plan, values, path)


def add_to_plan(out: Path, own: Plan) -> None:
    """Under a lock, because other commands may be adding to the same folder. A damaged plan is written anew."""
    with FileLock(out / ".addnorm.lock"):
        try:
            plan = read_plan(out)
        except Damaged:
            plan = Plan()
        plan.commands = list(dict.fromkeys([*plan.commands, *own.commands]))
        plan.runs = sorted({*plan.runs, *own.runs})
        plan.variants = list(dict.fromkeys([*plan.variants, *own.variants]))
        plan.baselines, plan.margin = own.baselines or plan.baselines, own.margin or plan.margin
        plan.across = plan.across if own.across is None else own.across
        plan.first_values = own.first_values | plan.first_values
        plan.chosen |= own.chosen
        plan.texts |= own.texts
        plan.stages |= own.stages
        for name, new in own.tunings.items():
            old = plan.tunings.get(name, new)
            kept = {"lr": new.lr or old.lr, "one_block": new.one_block or old.one_block}
            plan.tunings[name] = new.model_copy(update=kept | {"yardstick": new.yardstick and old.yardstick})
        files.write_json(out / "sweep.json", plan.model_dump(mode="json"))

"""`sweep.json`: what the commands run in a folder set out to do."""

from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from pydantic import BaseModel

from ..errors import Damaged
from . import files
from .migrations import upgraded_plan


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
    timings: dict[str, tuple[float, int]] = {}
    """Under `compare.equal=time`, a variant's seconds and the steps that fit into them, by its untimed tuning."""
    older_stages: dict[str, Any] = {}
    """See `migrations.older_stage`."""

    def then(self, later: Self) -> Self:
        """This plan with a later command's added to it."""
        tunings = dict(self.tunings)
        for name, new in later.tunings.items():
            old = tunings.get(name, new)
            kept = {"lr": new.lr or old.lr, "one_block": new.one_block or old.one_block}
            tunings[name] = new.model_copy(update=kept | {"yardstick": new.yardstick and old.yardstick})
        merged = {
            "commands": list(dict.fromkeys(self.commands + later.commands)),
            "runs": sorted({*self.runs, *later.runs}),
            "variants": list(dict.fromkeys(self.variants + later.variants)),
            "baselines": later.baselines or self.baselines,
            "margin": later.margin or self.margin,
            "across": self.across if later.across is None else later.across,
            "first_values": later.first_values | self.first_values,
            "texts": self.texts | later.texts,
            "tunings": tunings,
            "chosen": self.chosen | later.chosen,
            "timings": later.timings | self.timings,
        }
        return self.model_copy(update=merged)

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
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".addnorm.lock"):
        try:
            plan = read_plan(out)
        except Damaged:
            plan = Plan()
        files.write_json(out / "sweep.json", plan.then(own).model_dump(mode="json"))

"""`experiment=compare`: tunes each variant's rate in a pilot, then runs fresh seeds at that rate.

The jobs come in rounds. Each round follows from the stored results alone, so the same command resumes anywhere.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ..analysis import pilot
from ..analysis.variants import Variant
from ..errors import UserError
from ..store import names, runs
from ..store.plan import Plan, Stage, Tuning
from .grid import Choices, Composer, Job


@dataclass
class Search:
    """One variant in one setting. The grid's rates are where its pilot starts, and the grid's seeds are tested."""

    choices: Choices
    variant: Variant
    start: list[float]
    seeds: list[int]
    pilot_seeds: int
    trials: pilot.Trials = field(default_factory=dict)
    ended: bool = False


class Comparison:
    def __init__(self, jobs: list[Job], baseline: Variant, composer: Composer, plan: Plan) -> None:
        self.composer, self.plan = composer, plan
        alike: dict[str, list[Job]] = {}
        for job in jobs:
            alike.setdefault(names.tuning_name(job.identity), []).append(job)
        self.searches = {name: _search(own) for name, own in alike.items()}
        if alike and re.search(r"job\.(num|id)", composer.subdir_pattern):
            raise UserError("a comparison's jobs have no fixed numbers, so hydra.sweep.subdir cannot use them.")
        plan.tunings |= {name: Tuning() for name in alike}
        for name in alike:
            if self.searches[name].variant in (baseline, replace(baseline, norm="")):
                self._add_one_block(name)

    def rounds(self) -> Iterator[list[Job]]:
        """Each round's jobs must have run before the next is asked for. The plan learns their stages."""
        while waiting := {name: search for name, search in self.searches.items() if not search.ended}:
            jobs = {name: self._next_jobs(name, search) for name, search in waiting.items()}
            yield [job for own in jobs.values() for job in own]
            for name, search in waiting.items():
                if not search.ended:
                    _read_trials(search, jobs[name])

    def _add_one_block(self, name: str) -> None:
        search = self.searches[name]
        choices = _with(search.choices, {"model.depth": "1"})
        shallow = names.tuning_name(self.composer.job(choices).identity)
        self.searches.setdefault(
            shallow, Search(choices, search.variant, search.start, search.seeds, search.pilot_seeds)
        )
        self.plan.tunings.setdefault(shallow, Tuning(yardstick=True))
        self.plan.tunings[name].one_block = shallow

    def _next_jobs(self, name: str, search: Search) -> list[Job]:
        if rates := pilot.next_rates(search.trials, search.start, search.pilot_seeds):
            seeds = [pilot.SEEDS[len(search.trials.get(rate, []))] for rate in rates]
            return [self._job(search, rate, seed, "pilot") for rate, seed in zip(rates, seeds, strict=True)]
        search.ended = True
        rate = self.plan.tunings[name].lr = pilot.best_rate(search.trials)
        return [self._job(search, rate, seed, "test") for seed in search.seeds]

    def _job(self, search: Search, rate: float, seed: int, stage: Stage) -> Job:
        job = self.composer.job(_with(search.choices, {"optim.lr": repr(rate), "seed": str(seed)}))
        self.plan.stages[job.name] = stage
        return job


def _search(jobs: list[Job]) -> Search:
    options = jobs[0].training.compare
    assert options
    seeds = list(dict.fromkeys(job.training.seed for job in jobs))
    if len(seeds) == 1:
        seeds = list(range(seeds[0], seeds[0] + options.seeds))
    if taken := [seed for seed in seeds if seed in pilot.SEEDS]:
        raise UserError(f"seed={taken[0]} is one of the pilot's, so it cannot be tested. Choose another seed=.")
    rates = list(dict.fromkeys(job.training.optim.lr for job in jobs))
    return Search(jobs[0].choices, Variant.of(jobs[0].identity), rates, seeds, options.pilot_seeds)


def _read_trials(search: Search, jobs: list[Job]) -> None:
    for job in jobs:
        result = runs.finished_result(job.folder)
        if result is None:  # A choice made without this run would change once it had been tried again.
            search.ended = True
            return
        score = min((loss for loss in (result.val_loss, result.initial_loss) if loss is not None), default=math.inf)
        search.trials.setdefault(job.training.optim.lr, []).append(pilot.Trial(score, result.status == "learned"))


def _with(choices: Choices, changes: Choices) -> Choices:
    return {key: value for key, value in choices.items() if key.lstrip("+") not in changes} | changes

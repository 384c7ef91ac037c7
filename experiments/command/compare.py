"""`experiment=compare`: tunes each variant in a pilot, then runs fresh seeds with what the pilot chose.

The jobs come in rounds. Each round follows from the stored results alone, so the same command resumes anywhere.
"""

import hashlib
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..analysis import pilot, roles
from ..analysis.variants import Variant
from ..errors import OutOfReach, UserError
from ..store import names, runs
from ..store.plan import Plan, Stage, Tuning
from .grid import QUICK_KEYS, Composer, Job, changed


@dataclass
class Search:
    """One variant in one setting. The grid's rates are where its pilot starts, and the grid's seeds are tested.

    It has a candidate for each value of the keys in `compare.tune`, by the name of its tuning.
    """

    name: str
    candidates: dict[str, Job]
    tuned_keys: list[str]
    variant: Variant
    start: list[float]
    seeds: list[int]
    pilot_seeds: int
    trials: dict[str, pilot.Trials]
    ended: bool = False


class Comparison:
    def __init__(self, jobs: list[Job], composer: Composer, plan: Plan) -> None:
        self.composer, self.plan = composer, plan
        self.searches: dict[str, Search] = {}
        if jobs and re.search(r"job\.(num|id)", composer.subdir_pattern):
            raise UserError("a comparison's jobs have no fixed numbers, so hydra.sweep.subdir cannot use them.")
        for own in _by_search(jobs):
            self._add(_search(own), yardstick=False)

    def add_one_block(self, baseline: Variant) -> None:
        """For each of the baseline's searches, the same with one block."""
        baseline = replace(baseline, compared=())
        for search in list(self.searches.values()):
            if search.variant in (baseline, replace(baseline, norm="")) and (shallow := self._with_one_block(search)):
                if shallow.name not in self.searches:
                    self._add(shallow, yardstick=True)
                for name in search.candidates:
                    self.plan.tunings[name].one_block = shallow.name

    def _with_one_block(self, search: Search) -> Search | None:
        if "model.depth" in search.tuned_keys:
            return None
        try:
            jobs = [self.composer.job(changed(job.choices, {"model.depth": "1"})) for job in search.candidates.values()]
        except OutOfReach as error:
            print(f"The yardstick with one block is left out: {error}", file=sys.stderr)
            return None
        return replace(_search(jobs), start=search.start, seeds=search.seeds)

    def check_against(self, stored: Plan) -> None:
        """A pilot chooses among all the values that it has ever tried, so a later command must bring them along."""
        search_of = {name: search.name for search in self.searches.values() for name in search.candidates}
        for earlier, tunings in stored.searches().items():
            now = {search_of.get(name) for name in tunings}
            if len(now) > 1 or (now == {None} and earlier in self.searches):
                tried = "; ".join(roles.spelt_out(tuning.choice) for tuning in tunings.values())
                raise UserError(
                    f"{self.composer.out} holds a pilot that chooses among {tried}. To add to it, sweep all of these "
                    "again with compare.tune. Or choose another out=."
                )

    def rounds(self) -> Iterator[list[Job]]:
        """Each round's jobs must have run before the next is asked for. The plan learns their stages."""
        while waiting := [search for search in self.searches.values() if not search.ended]:
            jobs = [self._next_jobs(search) for search in waiting]
            yield [job for own in jobs for job in own]
            for search, own in zip(waiting, jobs, strict=True):
                if not search.ended:
                    _read_trials(search, own)

    def _add(self, search: Search, yardstick: bool) -> None:
        self.searches[search.name] = search
        for name, job in search.candidates.items():
            choice = {key: roles.value_of(key, names.flattened(job.identity)) for key in search.tuned_keys}
            tuning = Tuning(yardstick=yardstick, choice=choice, search=search.name if choice else None)
            self.plan.tunings.setdefault(name, tuning)

    def _next_jobs(self, search: Search) -> list[Job]:
        if wanted := pilot.next_runs(search.trials, search.start, search.pilot_seeds):
            return [
                self._job(search.candidates[name], rate, pilot.SEEDS[len(search.trials[name].get(rate, []))], "pilot")
                for name, rate in wanted
            ]
        search.ended = True
        for name, trials in search.trials.items():
            self.plan.tunings[name].lr = pilot.best_rate(trials)
        best = pilot.best_choice(search.trials)
        if search.tuned_keys:
            self.plan.chosen[search.name] = best
        rate = pilot.best_rate(search.trials[best])
        return [self._job(search.candidates[best], rate, seed, "test") for seed in search.seeds]

    def _job(self, like: Job, rate: float, seed: int, stage: Stage) -> Job:
        job = self.composer.job(changed(like.choices, {"optim.lr": repr(rate), "seed": str(seed)}))
        self.plan.stages[job.name] = stage
        return job


def _by_search(jobs: list[Job]) -> list[list[Job]]:
    """Groups the jobs that differ in nothing but seed, rate and the keys or config groups in `compare.tune`."""
    tune = (jobs[0].training.compare.tune or []) if jobs and jobs[0].training.compare else []
    roles.check_role("compare.tune", tune)
    for key in tune:
        if len({value for job in jobs for own, value in job.choices.items() if own.lstrip("+") == key}) < 2:
            raise UserError(f"compare.tune={key} needs values to choose from. Sweep it with a comma list: {key}=A,B.")
    alike: dict[object, list[Job]] = {}
    for job in jobs:
        others = tuple(item for item in job.choices.items() if item[0].lstrip("+") not in (*QUICK_KEYS, *tune))
        alike.setdefault(others if tune else names.tuning_name(job.identity), []).append(job)
    return list(alike.values())


def _search(jobs: list[Job]) -> Search:
    options = jobs[0].training.compare
    assert options
    seeds = list(dict.fromkeys(job.training.seed for job in jobs))
    if len(seeds) == 1:
        seeds = list(range(seeds[0], seeds[0] + options.seeds))
    if taken := [seed for seed in seeds if seed in pilot.SEEDS]:
        raise UserError(f"seed={taken[0]} is one of the pilot's, so it cannot be tested. Choose another seed=.")
    rates = list(dict.fromkeys(job.training.optim.lr for job in jobs))

    candidates = {names.tuning_name(job.identity): job for job in jobs}
    varying = roles.differing_keys([roles.as_compared(job.identity, QUICK_KEYS) for job in candidates.values()])
    roles.check_role("compare.tune", varying)  # A config group may set any key.
    shared = roles.as_compared(jobs[0].identity, [*QUICK_KEYS, *varying])
    name = next(iter(candidates))
    if varying:
        name = "search-" + hashlib.sha256(json.dumps(shared, sort_keys=True).encode()).hexdigest()[:16]
    trials: dict[str, pilot.Trials] = {own: {} for own in candidates}
    return Search(name, candidates, varying, Variant.of(shared), rates, seeds, options.pilot_seeds, trials)


def _read_trials(search: Search, jobs: list[Job]) -> None:
    for job in jobs:
        result = runs.finished_result(job.folder)
        if result is None:  # A choice made without this run would change once it had been tried again.
            search.ended = True
            return
        score = min((loss for loss in (result.val_loss, result.initial_loss) if loss is not None), default=math.inf)
        trials = search.trials[names.tuning_name(job.identity)]
        trials.setdefault(job.training.optim.lr, []).append(pilot.Trial(score, result.status == "learned"))

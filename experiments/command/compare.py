"""`experiment=compare`: tunes each variant in a pilot, then runs fresh seeds with what the pilot chose.

The jobs come in rounds. Each round follows from the stored results alone, so the same command resumes anywhere.
"""

import hashlib
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..analysis import pilot, roles
from ..analysis.roles import Values
from ..analysis.variants import Variant
from ..errors import OutOfReach, UserError
from ..store import runs
from ..store.migrations import as_in_format_4
from ..store.plan import Plan, Tuning
from .grid import Composer, changed
from .job import Job

SEARCHED = ("seed", "optim.lr")


@dataclass(eq=False)
class Search:
    """One variant in one setting. It has a candidate for each value of the keys in `compare.tune`."""

    jobs: list[Job]
    start: list[float]
    """The rates at which its pilot starts."""
    seeds: list[int]
    """Those that are tested."""
    is_yardstick: bool = False
    one_block: str | None = None
    """For a baseline, the name of its search with one block."""
    trials: dict[str, pilot.Trials] = field(default_factory=lambda: defaultdict(dict))
    has_ended: bool = False

    @cached_property
    def candidates(self) -> dict[str, Job]:
        return {job.tuning: job for job in self.jobs}

    @cached_property
    def tuned_keys(self) -> list[str]:
        return roles.differing_keys([roles.as_compared(job.values, SEARCHED) for job in self.candidates.values()])

    @cached_property
    def shared(self) -> Values:
        return roles.as_compared(self.jobs[0].values, [*SEARCHED, *self.tuned_keys])

    @cached_property
    def name(self) -> str:
        if not self.tuned_keys:
            return self.jobs[0].tuning
        return (
            "search-"
            + hashlib.sha256(json.dumps(as_in_format_4(self.shared), sort_keys=True).encode()).hexdigest()[:16]
        )

    def tunings(self) -> Iterator[tuple[str, Tuning]]:
        for name, job in self.candidates.items():
            choice = {key: roles.value_of(key, job.values) for key in self.tuned_keys}
            search = self.name if choice else None
            yield name, Tuning(yardstick=self.is_yardstick, one_block=self.one_block, choice=choice, search=search)


def searches_for(jobs: list[Job], composer: Composer) -> list[Search]:
    """Groups the jobs that differ in nothing but seed, rate and the keys or config groups in `compare.tune`."""
    if not jobs or (options := jobs[0].training.compare) is None:
        return []
    if re.search(r"job\.(num|id)", composer.subdir_pattern):
        raise UserError("a comparison's jobs have no fixed numbers, so hydra.sweep.subdir cannot use them.")
    roles.check_role("compare.tune", tune := options.tune or [])
    for key in tune:
        if len({value for job in jobs for own, value in job.choices.items() if own.lstrip("+") == key}) < 2:
            raise UserError(f"compare.tune={key} needs values to choose from. Sweep it with a comma list: {key}=A,B.")
    alike: dict[object, list[Job]] = {}
    for job in jobs:
        others = tuple(item for item in job.choices.items() if item[0].lstrip("+") not in (*SEARCHED, *tune))
        alike.setdefault(others if tune else job.tuning, []).append(job)
    searches = []
    for own in alike.values():
        seeds = list(dict.fromkeys(job.training.seed for job in own))
        seeds = seeds if len(seeds) > 1 else list(range(seeds[0], seeds[0] + options.seeds))
        if taken := [seed for seed in seeds if seed in pilot.SEEDS]:
            raise UserError(f"seed={taken[0]} is one of the pilot's, so it cannot be tested. Choose another seed=.")
        searches.append(Search(own, list(dict.fromkeys(job.training.optim.lr for job in own)), seeds))
        roles.check_role("compare.tune", searches[-1].tuned_keys)  # A config group may set any key.
    return searches


def with_one_block(searches: list[Search], baseline: Variant, plan: Plan, composer: Composer) -> list[Search]:
    """The yardsticks: for each of the baseline's searches, the same with one block and as many steps."""

    def shallow(job: Job) -> Job:
        steps = {"trainer.max_steps": str(plan.timings[job.tuning][1])} if plan.timings else {}
        return composer.job(changed(job.choices, {"model.depth": "1"} | steps))

    baseline, found = replace(baseline, compared=()), []
    for search in searches:
        if (
            Variant.of(search.shared) in (baseline, replace(baseline, norm=""))
            and "model.depth" not in search.tuned_keys
        ):
            try:
                jobs = [shallow(job) for job in search.candidates.values()]
            except OutOfReach as error:
                print(f"The yardstick with one block is left out: {error}", file=sys.stderr)
                continue
            found.append(Search(jobs, search.start, search.seeds, is_yardstick=True))
            search.one_block = found[-1].name
    return found


def check_against(searches: list[Search], stored: Plan, composer: Composer) -> None:
    """A pilot chooses among all the values that it has ever tried, so a later command must bring them along."""
    search_of = {name: search.name for search in searches for name in search.candidates}
    for earlier, tunings in stored.searches().items():
        now = {search_of.get(name) for name in tunings}
        if len(now) > 1 or (now == {None} and earlier in search_of.values()):
            tried = "; ".join(roles.spelt_out(tuning.choice) for tuning in tunings.values())
            raise UserError(
                f"{composer.out} holds a pilot that chooses among {tried}. To add to it, sweep all of these again "
                "with compare.tune. Or choose another out=."
            )


def rounds(searches: list[Search], plan: Plan, composer: Composer) -> Iterator[list[Job]]:
    """Each round's jobs must have run before the next is asked for. The plan learns what the pilots choose."""

    def job_for(like: Job, rate: float, seed: int, stage: runs.Stage) -> Job:
        job = composer.job(changed(like.choices, {"optim.lr": repr(rate), "seed": str(seed)}))
        return replace(job, stage=stage)

    def next_jobs(search: Search) -> list[Job]:
        candidates, options = search.candidates, search.jobs[0].training.compare
        trials = {name: search.trials[name] for name in candidates}
        if options and (wanted := pilot.next_runs(trials, search.start, options.pilot_seeds)):
            seeds = [pilot.SEEDS[len(trials[name].get(rate, []))] for name, rate in wanted]
            return [
                job_for(candidates[name], rate, seed, "pilot") for (name, rate), seed in zip(wanted, seeds, strict=True)
            ]
        search.has_ended, best = True, pilot.best_choice(trials)
        for name, own in trials.items():
            plan.tunings[name].lr = pilot.best_rate(own)
        if search.tuned_keys:
            plan.chosen[search.name] = best
        return [job_for(candidates[best], pilot.best_rate(trials[best]), seed, "test") for seed in search.seeds]

    while waiting := {search: next_jobs(search) for search in searches if not search.has_ended}:
        yield [job for jobs in waiting.values() for job in jobs]
        for search, jobs in waiting.items():
            _read_trials(search, [job for job in jobs if job.stage == "pilot"])


def _read_trials(search: Search, jobs: list[Job]) -> None:
    for job in jobs:
        result = runs.finished_result(job.folder)
        if result is None:  # A choice made without this run would change once it had been tried again.
            search.has_ended = True
            return
        score = min((loss for loss in (result.val_loss, result.initial_loss) if loss is not None), default=math.inf)
        trial = pilot.Trial(score, result.status == "learned")
        search.trials[job.tuning].setdefault(job.training.optim.lr, []).append(trial)

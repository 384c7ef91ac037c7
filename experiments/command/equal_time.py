"""`compare.equal=time`: gives each variant the steps that fit into the time that the baseline's take.

The steps are stored, so the sweep resumes and repeats exactly. The learning rate falls over a variant's own steps, and
the warm-up keeps its length. The model with one block takes the baseline's steps.
"""

import math
import statistics
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ..analysis.study import Row
from ..errors import UserError
from ..store import names
from ..store.runs import Result
from . import assembly, preflight
from .grid import Composer, changed
from .job import Job, settle_in
from .launching import Launching

TURNS, STEPS = 5, 30
"""The variants take turns at so many steps, so that a busy moment on the machine costs them all alike."""
Timings = dict[str, tuple[float, int]]


def timings_of(results: Iterable[Result]) -> Timings:
    """Each run repeats its timing, so a lost plan costs none."""
    timings = {}
    for settings in (result.settings for result in results if result.setting["trainer.timed_steps"]):
        untimed = settings | {"trainer": settings["trainer"] | {"time_budget": None, "timed_steps": None}}
        timings[names.tuning_name(untimed)] = settings["trainer"]["time_budget"], settings["trainer"]["timed_steps"]
    return timings


def add_timings(timings: Timings, rows: list[Row], baseline: str, launching: Launching) -> None:
    """For the planned runs of one setting. A new variant is timed beside one that has its steps already."""
    jobs = {row.tuning: row.job for row in sorted(rows, key=lambda row: row.variant != baseline)}
    if len({timings[name][0] for name in jobs if name in timings}) > 1:
        raise UserError(f"These variants were timed as different settings in {launching.out}. Choose another out=.")
    if not (new := [job for name, job in jobs.items() if name not in timings]):
        return
    if len({job.training.trainer.max_steps for job in jobs.values()}) > 1:
        raise UserError("compare.equal=time chooses each variant's steps, so trainer.max_steps can only be a setting.")
    known = [job for name, job in jobs.items() if name in timings]
    if not known and baseline not in {row.variant for row in rows}:
        raise UserError(f"compare.equal=time measures each variant beside the baseline, so sweep {baseline} too.")
    first, *others = *known[:1], *new
    print(f"Timing the steps of {1 + len(others)} variants...", file=sys.stderr)
    (seconds,) = launching.launch([replace(first, folder=launching.out)], "", partial(_step_seconds, others))
    steps = first.training.trainer.max_steps
    budget, steps = timings.setdefault(first.tuning, (float(f"{steps * statistics.median(seconds[0]):.3g}"), steps))
    for job, own in zip(others, seconds[1:], strict=True):
        share = statistics.median(theirs / mine for theirs, mine in zip(seconds[0], own, strict=True))
        timings[job.tuning] = budget, max(math.floor(steps * share), 1)


def timed(job: Job, timings: Timings, composer: Composer) -> Job:
    budget, steps = timings[job.tuning]
    return composer.job(
        changed(job.choices, {"++trainer.time_budget": repr(budget), "++trainer.timed_steps": str(steps)})
    )


def _step_seconds(others: list[Job], first: Job) -> list[list[float]]:
    """For each job, the time of a step in each turn. It is a job itself, so it runs where the training will."""
    from ..training.loop import fit

    jobs, gpu = [first, *others], settle_in(first.training)
    seconds: list[list[float]] = [[] for _ in jobs]
    for turn in range(TURNS):
        for job, own in zip(jobs, seconds, strict=True):
            settings = job.training
            if turn == 0:
                preflight.check_here(settings, gpu or 0)
            short = {
                "trainer": settings.trainer.model_copy(update={"max_steps": STEPS, "diagnostics": False}),
                "optim": settings.optim.model_copy(update={"lr": 1e-6}),  # No variant diverges at this rate.
                "data": settings.data.model_copy(update={"val_tokens": 1}),
            }
            fit(learner := assembly.build_learner(settings.model_copy(update=short)), gpu=gpu)
            own.append(learner.step_seconds() or math.nan)
    return seconds

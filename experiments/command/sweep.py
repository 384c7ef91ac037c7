"""Our Hydra sweeper: check every job, record the plan, launch what is not finished, and end with the report."""

import os
import shlex
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ..analysis import baselines, from_sweep, roles, texts
from ..analysis.roles import Values
from ..analysis.study import grouped
from ..analysis.variants import Variant
from ..errors import Damaged, UserError
from ..store import names, ownership, runs
from ..store.plan import Plan, add_to_plan, read_plan
from ..training import hardware
from . import assembly, compare, equal_time, grid, preflight, user_code
from .compare import Search
from .invocation import Stop, invocation
from .job import Job
from .launching import Launching
from .reporting import report_on

SHOWN_FAILURES = 10


class TakeOver(Callback):
    """Puts our sweeper in the place of Hydra's basic one, whose options it takes."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        sweeper = config.hydra.sweeper
        if not sweeper._target_.endswith(".basic_sweeper.BasicSweeper"):
            choice = config.hydra.runtime.choices["hydra/sweeper"]
            raise Stop(UserError(f"hydra/sweeper={choice} is not supported. Sweep with comma lists: seed=0,1,2."))
        sys.modules[Sweep.__module__] = sys.modules[__name__]
        Plugins.instance().register(Sweep)
        sweeper._target_ = f"{Sweep.__module__}.Sweep"


class Sweep(Sweeper):
    # Hydra takes plugins only from this namespace. Installed there, ours would load in every other Hydra app.
    __module__ = "hydra_plugins.addnorm"

    def __init__(self, max_batch_size: int | None = None, params: dict[str, str] | None = None) -> None:
        self.max_batch_size, self.params = max_batch_size, params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.composer = grid.Composer(config, hydra_context.config_loader)
        self.launching = Launching(hydra_context, config, self.max_batch_size)
        self.out = self.composer.out

    def sweep(self, arguments: list[str]) -> None:
        typed, entries = {argument.partition("=")[0] for argument in arguments}, self.composer.entries
        for group in "ordering", "norm":
            if group in typed and entries and all(group in entry.groups for entry in entries):
                raise UserError(f"compare.variants gives each variant its {group}, so leave out {group}=.")
        has_usual_norms = "norm" not in typed and str(self.params.get("norm")).startswith("tag(usual,")
        arguments = [*(f"{key}={values}" for key, values in self.params.items()), *arguments]
        try:
            with user_code.exit_as_error():
                jobs = self.composer.check(grid.expand(arguments, self.composer.loader), has_usual_norms)
                trainings = [job for job in jobs if job.settings.task == "train"]
                searches = self._plan(trainings) if trainings else []
                self.launching.launch([job for job in jobs if job.settings.task != "train"])
                if trainings:
                    self._train_and_report(trainings, searches)
        finally:
            HydraConfig.instance().cfg = None

    def _plan(self, jobs: list[Job]) -> list[Search]:
        """Begins this command's part of the plan, and returns the searches of a comparison."""
        self._check(jobs)
        options, stored = jobs[0].training.report, self._stored_plan()
        searches = compare.searches_for([job for job in jobs if job.settings.compare], self.composer)
        self.plan = plan = Plan(margin=options.margin, across=options.across, tunings=_tunings(searches))
        finished = list(runs.read_runs(self.out, stored)[0].values())
        rows = [{"settings": job.values, "tuning": job.tuning, "job": job} for job in jobs]
        table = from_sweep.labelled([*rows, *map(from_sweep.row_of, finished)], stored.then(plan))
        planned = table[: len(jobs)]
        values = list(planned.compared)
        plan.first_values = {key: _first_value(key, values) for key in roles.varying_keys(values)}
        plan.variants = list(dict.fromkeys(zip(planned.ordering, planned.norm, strict=True)))
        baseline = self._choose_baselines(options.baseline or [], table, stored)
        if searches and getattr(jobs[0].settings.compare, "equal", None) == "time":
            plan.timings = equal_time.timings_of(finished) | stored.timings
            label = dict(zip(table.identity, table.variant, strict=True)).get(baseline, baseline.name)
            for own in grouped(planned, "setting").values():
                (name,) = baselines.in_setting([label], [row.variant for row in own])
                equal_time.add_timings(plan.timings, own, name, self.launching)
        shallow = compare.with_one_block(searches, baseline, plan, self.composer)
        if plan.timings:
            searches = [
                replace(search, jobs=[equal_time.timed(job, plan.timings, self.composer) for job in search.jobs])
                for search in searches
            ]
        names_in_use = {search.name for search in searches}
        searches += {search.name: search for search in shallow if search.name not in names_in_use}.values()
        compare.check_against(searches, stored, self.composer)
        plan.tunings = _tunings(searches)
        for key, job in {texts.key(job.identity): job for job in jobs}.items():
            plan.texts[key] = stored.texts.get(key) or texts.measure(
                assembly.corpus_for(job.training), job.training.data
            )
        invocation.out = str(self.out)
        plan.commands = [shlex.join(invocation.command())]
        return searches

    def _check(self, jobs: list[Job]) -> None:
        for job in jobs:
            preflight.check_options(job.training, alone=False)
            if self.launching.uses_joblib:  # Other launchers may run the jobs on other machines.
                hardware.check_accelerator(job.training.trainer)
        ownership.check_report_files(self.out)
        for job in {job.tuning: job for job in jobs if job.settings.has_other_code}.values():
            if job.training.trainer.accelerator == "cpu" and not preflight.memory_problem(job.training):
                preflight.check_architecture(job.training, torch.device("cpu"))

    def _stored_plan(self) -> Plan:
        try:
            return read_plan(self.out)
        except Damaged as damage:
            ownership.check_damaged_json(self.out / "sweep.json")
            print(f"{damage}. Writing it anew.", file=sys.stderr)
            return Plan()

    def _choose_baselines(self, typed: list[str], table: pd.DataFrame, stored: Plan) -> Variant:
        """Returns the first. The plan gets their options too, so that no later variant is taken for one."""
        label_of = dict(zip(table.tuning, table.variant, strict=True))
        entries = {text: label_of[job.tuning] for text, job in self.composer.by_entry.items()}
        wanted = [entries.get(name, name) for name in typed]
        chosen = baselines.choose(wanted, from_sweep.candidates(table), stored.then(self.plan))
        if typed or not stored.baselines:
            follows_edits = not any("code=" in name for name in typed)  # Unless one version of the code was asked for.
            self.plan.baselines = [own.label(own.options if follows_edits else dict(own.details)) for own in chosen]
        return chosen[0]

    def _train_and_report(self, jobs: list[Job], searches: list[Search]) -> None:
        done = self._train([job for job in jobs if not job.settings.compare], "Runs")
        for number, own in enumerate(compare.rounds(searches, self.plan, self.composer), 1):
            counts = " and ".join(f"{count} {stage}" for stage, count in Counter(job.stage for job in own).items())
            done += self._train(own, f"Round {number}, {counts} runs")
        print(f"Writing the report on {len(done)} runs...", file=sys.stderr)
        options = jobs[0].training.report.model_copy(update={"baseline": None})  # The plan has it, in full.
        report_on(self.out, options)
        _raise_failures(done)

    def _train(self, jobs: list[Job], title: str) -> list[Job]:
        self.plan.runs += [os.path.relpath(job.folder, self.out) for job in jobs]
        add_to_plan(self.out, self.plan)
        finished = {job.name for job in jobs if runs.finished_result(job.folder)}
        self.launching.launch([job for job in jobs if job.name not in finished], title)
        wanted = [job for job in jobs if job.name in finished and job.training.trainer.keep_checkpoints]
        if count := sum(not (job.folder / "last.ckpt").exists() for job in wanted):
            print(
                f"{count} runs had finished without keeping a checkpoint. Delete a run's result.json to train it again."
            )
        return jobs


def _raise_failures(jobs: list[Job]) -> None:
    results = {job.folder: runs.read_result(job.folder) for job in jobs}
    problems = [
        f"  {folder}: {result.error if result else 'left no result'}"
        for folder, result in results.items()
        if not result or result.status == "failed"
    ]
    if problems:
        lines = [f"{len(problems)} of {len(jobs)} runs failed:", *problems[:SHOWN_FAILURES]]
        if len(problems) > SHOWN_FAILURES:
            lines.append("  runs.csv lists the rest.")
        raise UserError("\n".join([*lines, f"To try them again:\n  {shlex.join(invocation.command())}"]))


def _tunings(searches: list[Search]) -> dict[str, Any]:
    return dict(pair for search in searches for pair in search.tunings())


def _first_value(key: str, runs: list[Values]) -> Any:
    """An option of an ordering or a norm counts only where it applies."""
    return roles.value_of(key, next(run for run in runs if key in run or not key.startswith(names.VARIANT)))

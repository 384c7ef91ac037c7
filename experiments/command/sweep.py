"""Our Hydra sweeper: check every job, record the plan, launch what is not finished, and end with the report."""

import os
import shlex
import sys
from collections import Counter
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ..analysis import from_sweep, roles, texts
from ..analysis.records import Values
from ..analysis.variants import GROUPS, Variant, choose_baseline, stored_baseline, with_planned
from ..errors import Damaged, UserError
from ..store import names, ownership, runs
from ..store.plan import Plan, Tuning, add_to_plan, read_plan
from ..training import hardware
from . import assembly, grid, preflight, user_code
from .compare import Comparison
from .invocation import Stop, invocation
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
        self.launching = Launching(hydra_context, task_function, config, self.max_batch_size)
        self.out = self.composer.out

    def sweep(self, arguments: list[str]) -> None:
        typed = {argument.partition("=")[0] for argument in arguments}
        entries = self.composer.entries
        for group in "ordering", "norm":
            if group in typed and entries and all(group in entry.groups for entry in entries):
                raise UserError(f"compare.variants gives each variant its {group}, so leave out {group}=.")
        self.composer.has_usual_norms = "norm" not in typed and str(self.params.get("norm")).startswith("tag(usual,")
        try:
            with user_code.exit_as_error():
                self._sweep([*(f"{key}={values}" for key, values in self.params.items()), *arguments])
        finally:
            HydraConfig.instance().cfg = None

    def _sweep(self, arguments: list[str]) -> None:
        jobs = self.composer.check(grid.expand(arguments, self.composer.loader))
        trainings = [job for job in jobs if job.settings.task == "train"]
        if not trainings:
            self.launching.launch(jobs, "Jobs")
            return
        self._check(trainings)
        options = trainings[0].training.report
        self.plan = Plan(margin=options.margin, across=options.across)
        comparison = Comparison([job for job in trainings if job.settings.compare], self.composer, self.plan)
        stored = self._stored_plan()
        comparison.add_one_block(self._start_plan(trainings, stored))
        comparison.check_against(stored)
        invocation.out = str(self.out)
        self.plan.commands = [shlex.join(invocation.command())]

        self.launching.launch([job for job in jobs if job.settings.task != "train"], "Jobs")
        done = [job for job in trainings if not job.settings.compare]
        self._train(done, "Runs")
        for number, own in enumerate(comparison.rounds(), 1):
            stages = Counter(self.plan.stages[job.name] for job in own)
            counts = " and ".join(f"{count} {stage}" for stage, count in stages.items())
            self._train(own, f"Round {number}, {counts} runs")
            done += own
        if trainings[0].training.trainer.keep_checkpoints:
            _name_missing_checkpoints(done)
        print(f"Writing the report on {len(done)} runs...", file=sys.stderr)
        report_on(self.out, options.model_copy(update={"baseline": None}))  # The plan has it, in full.
        self._raise_failures(done)

    def _check(self, jobs: list[grid.Job]) -> None:
        for job in jobs:
            preflight.check_options(job.training, alone=False)
            if self.launching.uses_joblib:  # Other launchers may run the jobs on other machines.
                hardware.check_accelerator(job.training.trainer)
        ownership.check_report_files(self.out)
        for job in {names.tuning_name(job.identity): job for job in jobs if job.settings.has_other_code}.values():
            if job.training.trainer.accelerator == "cpu" and not preflight.memory_problem(job.training):
                preflight.check_architecture(job.training, torch.device("cpu"))

    def _stored_plan(self) -> Plan:
        try:
            return read_plan(self.out)
        except Damaged as damage:
            ownership.check_damaged_json(self.out / "sweep.json")
            print(f"{damage}. Writing it anew.", file=sys.stderr)
            return Plan()

    def _start_plan(self, jobs: list[grid.Job], stored: Plan) -> Variant:
        """Begins this command's part of the plan, and returns the first baseline. Nothing is written yet."""
        tunings = [self.plan.tunings.get(names.tuning_name(job.identity), Tuning()) for job in jobs]
        own = [roles.as_compared(job.identity, tuning.choice) for job, tuning in zip(jobs, tunings, strict=True)]
        merged = Plan(tunings=stored.tunings | self.plan.tunings)
        placed = [from_sweep.placed(run, merged) for run in runs.read_runs(self.out, stored.runs)[0]]
        everything = own + [entry.values for entry in placed if not entry.tuning.yardstick]
        across = stored.across if self.plan.across is None else self.plan.across
        compared = roles.compared_keys(across or [], everything)
        candidates = with_planned([Variant.of(values, compared) for values in everything], stored.variants)
        self.plan.first_values = {key: _first_value(key, own) for key in roles.varying_keys(own)}
        self.plan.variants = list(dict.fromkeys((values["ordering.name"], values["norm.name"]) for values in own))
        by_job = dict(zip((job.name for job in jobs), candidates, strict=False))
        baseline = self._choose_baselines(jobs[0].training.report.baseline or [], candidates, by_job, stored)
        self.plan.texts = stored.texts
        for job in jobs:
            if (key := texts.key(job.identity)) not in self.plan.texts:
                self.plan.texts[key] = texts.measure(assembly.corpus_for(job.training), job.training.data)
        return baseline

    def _choose_baselines(
        self, typed: list[str], candidates: list[Variant], by_job: dict[str, Variant], stored: Plan
    ) -> Variant:
        """Returns the first. The plan gets their options too, so that no later variant is taken for one."""
        listing = Plan(
            variants=list(dict.fromkeys([*stored.variants, *self.plan.variants])),
            first_values=self.plan.first_values | stored.first_values,
        )
        if stored.baselines and not typed:
            return choose_baseline(stored_baseline(stored.baselines[0], candidates), candidates, listing)
        chosen = []
        for name in typed or [""]:
            if jobs := self.composer.by_entry.get(name):
                baseline = choose_baseline(None, [by_job[job.name] for job in jobs], listing)
            else:
                baseline = choose_baseline(name, candidates, listing)
            chosen.append(baseline)
            # A user's baseline follows the edits to its code, unless one version was asked for.
            self.plan.baselines.append(baseline.label(dict(baseline.details) if "code=" in name else baseline.options))
        return chosen[0]

    def _train(self, jobs: list[grid.Job], title: str) -> None:
        self.plan.runs += [os.path.relpath(job.folder, self.out) for job in jobs]
        self.out.mkdir(parents=True, exist_ok=True)
        add_to_plan(self.out, self.plan)
        self.launching.launch([job for job in jobs if not runs.finished_result(job.folder)], title)

    def _raise_failures(self, jobs: list[grid.Job]) -> None:
        problems = []
        for job in jobs:
            result = runs.read_result(job.folder)
            if not result or result.status == "failed":
                problems.append(f"  {job.folder}: {result.error if result else 'left no result'}")
        if problems:
            lines = [f"{len(problems)} of {len(jobs)} runs failed:", *problems[:SHOWN_FAILURES]]
            if len(problems) > SHOWN_FAILURES:
                lines.append("  runs.csv lists the rest.")
            raise UserError("\n".join([*lines, f"To try them again:\n  {shlex.join(invocation.command())}"]))


def _first_value(key: str, runs: list[Values]) -> Any:
    """An option of an ordering or a norm counts only where it applies."""
    return roles.value_of(key, next(run for run in runs if key in run or not key.startswith(GROUPS)))


def _name_missing_checkpoints(jobs: list[grid.Job]) -> None:
    if count := sum(bool(runs.finished_result(job.folder)) and not (job.folder / "last.ckpt").exists() for job in jobs):
        print(f"{count} runs had finished without keeping a checkpoint. Delete a run's result.json to train it again.")

"""The Hydra callback around a multirun: check every job first, show one progress bar, and end with the report."""

import shlex
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from rich.progress import MofNCompleteColumn, Progress

from ..errors import UserError
from ..report import publish
from ..store import files
from ..store.runs import choose_baseline
from .identity import run_id
from .invocation import Stop, invocation
from .job import check_devices
from .settings import Settings, TrainSettings, read_settings


class Sweep(Callback):
    def __init__(self) -> None:
        self.planned: list[str] = []

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with _stopping():
            trainings = {}
            for job in _compose_jobs(config):
                name = run_id(job)  # Also reads the text and imports the user's code.
                if isinstance(job, TrainSettings) and job.task == "train":
                    check_devices(job, alone=False)
                    trainings[name] = job
            if not trainings:
                return
            self.out, self.planned = Path(config.hydra.sweep.dir), list(trainings)
            self._record_plan(list(trainings.values()))
            invocation.cleanup.enter_context(_progress_bar([self.out / name for name in self.planned]))

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        invocation.cleanup.close()
        if not self.planned:
            return
        with _stopping():
            publish.publish(self.out, baseline=None)
            results = {name: files.read_json(self.out / name / "result.json") for name in self.planned}
            problems = [
                f"  {self.out / name}: {result['error'] if result else 'left no result'}"
                for name, result in results.items()
                if not result or result["status"] == "failed"
            ]
            if problems:
                retry = f"To try them again:\n  {shlex.join(invocation.command())}"
                raise UserError("\n".join([f"{len(problems)} of {len(results)} runs failed:", *problems, retry]))

    def _record_plan(self, jobs: list[TrainSettings]) -> None:
        plan = files.read_json(self.out / "sweep.json") or {
            "commands": [],
            "runs": [],
            "variants": [],
            "baseline": None,
        }
        variants = sorted({*plan["variants"], *(f"{job.ordering.name}/{job.norm.name}" for job in jobs)})
        baseline = jobs[0].report.baseline or plan["baseline"]
        choose_baseline(baseline and baseline.partition("[")[0], variants)
        invocation.out = str(self.out)
        self.out.mkdir(parents=True, exist_ok=True)
        commands = list(dict.fromkeys([*plan["commands"], shlex.join(invocation.command())]))
        runs = sorted({*plan["runs"], *self.planned})
        files.write_json(
            self.out / "sweep.json", {"commands": commands, "runs": runs, "variants": variants, "baseline": baseline}
        )


@contextmanager
def _stopping() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Stop(error) from None


def _compose_jobs(config: DictConfig) -> Iterator[Settings]:
    """The settings of each job that Hydra's sweeper is about to launch."""
    loader = GlobalHydra.instance().config_loader()
    axes = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
    overrides = OverridesParser.create(loader).parse_overrides([*axes, *config.hydra.overrides.task])
    (jobs,) = BasicSweeper.split_arguments(overrides, None)
    print(f"Checking {len(jobs)} runs...", file=sys.stderr)
    return (read_settings(loader.load_sweep_config(config, job)) for job in jobs)


@contextmanager
def _progress_bar(folders: list[Path]) -> Iterator[None]:
    """Jobs run in other processes or on other machines, so the bar watches their result files."""

    def written(folder: Path) -> int:
        return (folder / "result.json").stat().st_mtime_ns if (folder / "result.json").exists() else 0

    results = {folder: files.read_json(folder / "result.json") for folder in folders}
    waiting = {
        folder: written(folder) for folder, result in results.items() if not result or result["status"] == "failed"
    }
    stopped = threading.Event()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, refresh_per_second=2, speed_estimate_period=3600) as progress:
        task = progress.add_task("Runs", total=len(folders), completed=len(folders) - len(waiting))

        def update() -> None:
            progress.update(task, completed=len(folders) - sum(written(f) == then for f, then in waiting.items()))

        def watch() -> None:
            while not stopped.wait(1):
                update()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
            update()

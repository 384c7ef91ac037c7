"""`experiment=report`, and the report that ends a sweep."""

from pathlib import Path

from hydra.utils import to_absolute_path

from ..report import publish, sources
from ..store import ownership
from .arguments import unquoted
from .settings import Report, ReportSettings


def run(settings: ReportSettings, folder: Path) -> None:
    report_on(Path(settings.out), settings.report)


def report_on(out: Path, options: Report) -> None:
    start = Path(to_absolute_path("."))  # Where the command was typed, also under hydra.job.chdir.
    if start != Path.cwd():
        out = start / out
    ownership.check_report_files(out)
    study = sources.read_sweep(out, options.baseline, start)
    study.runs["arguments"] = study.runs.arguments.map(lambda stored: list(map(unquoted, stored)))
    publish.publish(study, out)

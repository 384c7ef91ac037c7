"""`experiment=report`, and the report that ends a sweep."""

from pathlib import Path

from hydra.utils import to_absolute_path

from ..analysis import from_sweep, from_table
from ..errors import UserError
from ..report import publish
from ..settings import Report, ReportSettings
from ..store import ownership
from .arguments import unquoted


def run(settings: ReportSettings, folder: Path) -> None:
    options, out = settings.report, _as_typed(Path(settings.out))
    if options.runs is None:
        report_on(out, options)
        return
    path = _as_typed(Path(options.runs))
    if any(path.resolve() == own.resolve() for pattern in ownership.REPORT_FILES for own in out.glob(pattern)):
        raise UserError(f"the report would replace {options.runs}, which it is made from. Choose another out=.")
    if (out / "sweep.json").exists():
        raise UserError(f"{out} holds a sweep, whose report this one would replace. Choose another out=.")
    ownership.check_report_files(out)
    if options.across:
        raise UserError("report.across is for a sweep. In a table, whatever is compared belongs in the variant's name.")
    columns = {str(ours): theirs for ours, theirs in (options.columns or {}).items()}
    study = from_table.read(path, f"report.runs: {options.runs}", options.baseline, columns, options.encoding)
    publish.publish(study, out, options.margin)


def report_on(out: Path, options: Report) -> None:
    ownership.check_report_files(out)
    study = from_sweep.read(out, options.baseline, options.across, _as_typed(Path()))
    study.runs["arguments"] = [list(map(unquoted, own)) for own in study.runs.arguments]
    publish.publish(study, out, options.margin)


def _as_typed(path: Path) -> Path:
    """A relative path starts where the command was typed, also under hydra.job.chdir."""
    start = Path(to_absolute_path("."))
    return path if start == Path.cwd() else start / path

"""`experiment=papers`: the published claims about norm orderings, each measured and judged by a stated rule."""

from dataclasses import asdict
from pathlib import Path

import pandas as pd
from rich.progress import track

from ..command import preflight
from ..command.identity import claim
from ..display import print_table
from ..settings import PapersSettings
from ..store import files, ownership
from . import designs, orderings
from .findings import seeded


def run(settings: PapersSettings, folder: Path) -> None:
    deepest = max(*settings.papers.depths, 2 * settings.model.depth)
    preflight.check_here(seeded(settings, "pre", deepest)[0])
    claim(folder, settings)
    studies = orderings.STUDIES + designs.STUDIES
    findings = [finding for study in track(studies, "Measuring") for finding in study(settings)]
    rows = [asdict(finding) | {"holds": bool(finding.holds)} for finding in findings]
    ownership.write_listed(folder, {"papers.csv": files.as_csv(pd.DataFrame(rows))})
    files.write_result(folder, {"findings": rows})
    table = [[f.source, f.statement, f.measured, f.rule, "holds" if f.holds else "not reproduced"] for f in findings]
    print_table("The papers' claims", ["source", "claim", "measured", "rule", "verdict"], table)
    print(f"Results: {folder} (papers.csv, result.json)")

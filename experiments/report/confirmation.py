"""Commands that run a grid's leaders and baseline again on fresh seeds, each at its best rate, into one new report."""

import shlex
from pathlib import Path

from ..analysis.study import Row, Study, grouped

FRESH_SEEDS, LEADERS = 8, 2
REPLACED = ("seed=", "out=", "report.baseline=", "report.across=", "compare.variants=")


def commands(out: Path, study: Study, summary: list[Row]) -> list[str]:
    """None where a pilot chose the rates, since the tested seeds were fresh already."""
    if len({row.variant for row in summary}) < 2:
        return []
    first = study.compared.seed[study.compared.stage == "test"].max() + 1
    seeds = ",".join(map(str, range(first, first + FRESH_SEEDS)))
    found = []
    for rows in grouped([row for row in summary if row.learned and not row.is_tuned], "setting").values():
        by_name = {row.variant: row for row in rows}
        baselines = [name for name in grouped(rows, "baseline") if name in by_name]
        for place, name in enumerate(dict.fromkeys([*baselines, *list(by_name)[:LEADERS]]), 1):
            words = [word for word in by_name[name].arguments if not word.lstrip("+").startswith(REPLACED)]
            if study.plan.across:
                words.append(f"++report.across=[{','.join(study.plan.across)}]")
            if name in baselines:  # A command can name only those that have run before it.
                words.append(f"report.baseline={name if place == 1 else '[' + ','.join(baselines[:place]) + ']'}")
            found.append(shlex.join(["addnorm", *words, f"seed={seeds}", f"out={out / 'confirm'}"]))
    return found

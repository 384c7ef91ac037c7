"""What could overturn one setting's verdicts. Each caution stands in its answer, and under its table for a paper."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator

from ..analysis.pilot import CLIFF
from ..analysis.study import Caution, Row, Study
from ..display import listed, some

NOTABLE_REPEATS = 0.2
NOTABLE_TIME_GAP = 0.2


def for_setting(
    study: Study, runs: list[Row], rows: list[Row], simpler: dict[str, float], margin: float
) -> list[Caution]:
    """`runs` are the setting's runs, `rows` its part of the summary, and `simpler` its yardsticks."""
    facts, firsts = study.texts.get(runs[0].setting), [row for row in rows if row.place == 0]
    return [
        *study.doubts,
        *about_repeats(facts.repeated_share if facts else 0),
        *_about_the_yardsticks(firsts, simpler, runs),
        *_about_the_rates([row for row in firsts if row.lr], study.elsewhere),
        *_about_the_tuning(study, runs),
        *_about_the_time(study, firsts),
        *_about_the_margin(rows, margin),
        *_about_the_versions(study, runs),
    ]


def _key(key: str, value: object) -> str:
    return shlex.quote(f"{key}={value}")


def _new_folder(study: Study) -> str:
    return _key("out", f"{study.source}-new")


def about_repeats(share: float) -> Iterator[Caution]:
    if share >= NOTABLE_REPEATS:
        matter = f"About {share:.0%} of the held-out data repeats the training data, so a low loss may be memory."
        yield Caution(matter, "Remove the repeats, or score on a file that shares nothing with it: data.val_path=FILE")


def _about_the_yardsticks(rows: list[Row], simpler: dict[str, float], runs: list[Row]) -> Iterator[Caution]:
    if not rows or not simpler:
        return
    longer = f"Run the sweep with more steps: trainer.max_steps={2 * runs[0].settings['trainer.max_steps']}"
    leader, counts = rows[0], {name: loss for name, loss in simpler.items() if name != "one_block"}
    if unbeaten := [f"{name} ({loss:.3f})" for name, loss in counts.items() if loss <= leader.loss]:
        matter = (
            f"Even the best variant does not beat a table of counts: {leader.variant} ({leader.loss:.3f}) against "
            f"{listed(unbeaten)}. Among models so weak, the one whose blocks do least may rank first."
        )
        yield Caution(
            matter, longer if leader.is_tuned else "Use a recipe that is made to beat them: experiment=compare"
        )
    for row in rows:
        if row.has_one_block and row.loss > simpler.get("one_block", math.inf):
            losses = f"{row.loss:.3f} against {simpler['one_block']:.3f}"
            yield Caution(
                f"{row.variant} does not beat itself with one block ({losses}), so its depth is of no use yet.", longer
            )


def _about_the_rates(rows: list[Row], elsewhere: bool) -> Iterator[Caution]:
    def named(own: list[Row]) -> str:
        return some([f"{row.variant} ({row.lr:g})" for row in own], shown=8)

    if edge := [row for row in rows if row.at_edge or row.rates == 1]:
        rates = sorted({rate for row in edge for rate in (row.lr / 3, row.lr, row.lr * 3)})
        wider = ",".join(dict.fromkeys(f"{rate:.3g}" for rate in rates))
        remedy = f"Add runs at the rates {wider}, and read the new table: report.runs=FILE"
        matter = f"A better learning rate may lie beyond those that were tried for {named(edge)}."
        yield Caution(matter, remedy if elsewhere else f"Give the sweep more rates: optim.lr={wider}")
    if cliffs := [row for row in rows if row.cliff and row.is_tuned]:
        matter = (
            f"A cliff lies beside the chosen rate of {named(cliffs)}: a neighbouring rate is over {CLIFF} nats worse, "
            "or fails to learn. Losses there can be skewed, which makes the intervals too narrow."
        )
        yield Caution(matter, f"More seeds make that matter less: compare.seeds={2 * max(row.runs for row in cliffs)}")


def _about_the_tuning(study: Study, runs: list[Row]) -> Iterator[Caution]:
    """Commands that add variants to a folder may have offered their pilots other values."""
    offers: dict[str, dict[str, set[object]]] = {}
    for run in runs:
        for key, value in study.plan.tunings[run.tuning].choice.items() if run.choice else ():
            offers.setdefault(key, {}).setdefault(run.search, set()).add(value)
    for key, by_search in offers.items():
        if len(set(map(frozenset, by_search.values()))) > 1:
            values = ",".join(sorted(map(str, set().union(*by_search.values()))))
            matter = f"The variants were tuned over different values of {key}, which may favour one of them."
            yield Caution(matter, f"Run the sweep for all of them with all the values: {_key(key, values)}")


def _about_the_time(study: Study, rows: list[Row]) -> Iterator[Caution]:
    """The steps come from one short timing, which other work on the machine can distort."""
    timed = [row for row in rows if row.settings.get("trainer.time_budget") and row.seconds > 0]
    timed.sort(key=lambda row: row.seconds)
    if timed and timed[-1].seconds > (1 + NOTABLE_TIME_GAP) * timed[0].seconds:
        times = " and ".join(f"{row.variant} for {row.seconds:.1f} seconds" for row in (timed[0], timed[-1]))
        matter = f"The runs did not take equal time, so the timing may have been off: the sweep trained {times}."
        yield Caution(matter, f"Repeat it on a quiet machine, in a new folder: {_new_folder(study)}")


def _about_the_margin(rows: list[Row], margin: float) -> Iterator[Caution]:
    lowest = min((abs(row.loss) for row in rows if row.conclusion == "equal"), default=math.inf)
    if margin > lowest / 10:
        matter = f'A margin of {margin:g} is wide beside a loss of {lowest:.2g}, so "equal" is weak.'
        yield Caution(matter, f"Narrow it: report.margin={(lowest or margin) / 100:.1g}")


def _about_the_versions(study: Study, runs: list[Row]) -> Iterator[Caution]:
    mixed = []
    for library in dict.fromkeys(name for run in runs for name in run.versions):
        counts = Counter(run.versions.get(library, "unknown") for run in runs)
        if len(counts) > 1:
            mixed.append(f"{library} {some([f'{version} ({count})' for version, count in counts.most_common()])}")
    if mixed:
        matter = f"These runs were made with different library versions, and are pooled: {'; '.join(mixed)}."
        yield Caution(matter, f"To train them all with today's, give the sweep a new folder: {_new_folder(study)}")

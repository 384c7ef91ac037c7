"""One setting's answer, in plain sentences."""

import math
from collections.abc import Iterator

import pandas as pd

from ..analysis.statistics import MOST_SEEDS
from ..analysis.study import Row, grouped
from ..display import listed, some

NOTABLE_SIZE_GAP = 0.1
YARDSTICKS = {
    "triples": "counts of triples",
    "pairs": "counts of pairs",
    "frequencies": "frequencies",
}


def decimals(margin: float) -> int:
    """Enough to show a tenth of the margin."""
    return max(3, 1 - math.floor(math.log10(margin)))


def number(value: float, places: int, sign: str = "") -> str:
    return "" if pd.isna(value) else f"{value:{sign}.{places}f}"


def verdicts(every: list[Row], margin: float) -> list[str]:
    """For the setting's rows of the summary, best first."""
    sentences, places, against = [], decimals(margin), grouped(every, "baseline")
    rows = [row for row in every if row.place == 0]
    by_name = {row.variant: row for row in rows if pd.notna(row.loss) and row.learned}
    if by_name:
        leader = next(iter(by_name.values()))
        sizes = _sizes(leader, by_name.get(leader.baseline))
        among = " of those that never diverged" if any(row.diverged for row in rows) else ""
        sentences.append(f"{leader.variant} has the lowest mean loss{among}, {leader.loss:.{places}f}{sizes}.")
        for name in against:
            if name in by_name and name != leader.variant:
                subject = f"The baseline, {name}," if len(against) == 1 else f"The baseline {name}"
                sentences[0] += f" {subject} has {by_name[name].loss:.{places}f}."
    elif any(row.errors < row.runs for row in rows) and not any(row.learned for row in rows):
        sentences.append("No variant learned.")
    for name, own in against.items():
        for conclusion in "better", "worse", "equal", "undecided", "failed", "untested":
            sentences += [_verdict(row, by_name.get(name), margin) for row in own if row.conclusion == conclusion]
    if detectable := [row.detectable for row in every if row.is_tested and not _equals_the_baseline(row)]:
        sentences.append(_scope(rows, detectable, places))
    sentences += [*equal_time(rows), *_tuned_choices(rows)]
    for name, own in against.items():
        sentences += _unshared_seeds(own, "the baseline" if len(against) == 1 else name)
    return list(dict.fromkeys(sentences))  # A variant that failed has failed against every baseline.


def equal_time(rows: list[Row]) -> Iterator[str]:
    if rows and (budget := rows[0].settings.get("trainer.time_budget")):
        steps = {row.variant: row.settings["trainer.timed_steps"] for row in rows}
        each = [f"{name} {count:,} steps of {1000 * budget / count:,.1f} ms" for name, count in steps.items()]
        yield (
            f"A timing before the runs gave each variant the steps that fit into {budget:g} seconds: {listed(each)}. "
            "The intervals do not cover an error in that timing."
        )


def simpler_models(yardsticks: dict[str, float], every: list[Row]) -> list[str]:
    shallow = next((row.variant for row in every if row.has_one_block), "the baseline")
    shallow = "the baseline" if {row.baseline for row in every} == {shallow} else shallow
    titles = {"one_block": f"{shallow} with one block"} | YARDSTICKS
    known = [f"{title} {yardsticks[name]:.3f}" for name, title in titles.items() if name in yardsticks]
    return [f"Simpler models have these losses: {', '.join(known)}."] if known else []


def still_in_the_pilot(runs: list[Row]) -> list[str]:
    """For the runs of the variants that have no row in the summary."""
    sentences = []
    for variant in sorted({run.variant for run in runs}):
        errors = [run.error for run in runs if run.variant == variant and run.status == "failed"]
        reason = f"stopped at an error ({errors[0]})" if errors else "is unfinished"
        sentences.append(f"{variant} is untested: its pilot {reason}.")
    return sentences


def costs(rows: list[Row], yardsticks: dict[str, float]) -> list[str]:
    """For each variant, how much its rate matters and what it costs."""
    parts = {row.variant: list(_facts(row, "pairs" in yardsticks)) for row in rows if row.errors < row.runs}
    return [f"{variant} {listed(own)}." for variant, own in parts.items() if own]


def _equals_the_baseline(row: Row) -> bool:
    """Whether it has the baseline's loss on every seed."""
    return row.low == row.high == 0


def _sizes(row: Row, other: Row | None) -> str:
    """Says so if two variants are not of one size, because the larger may lead for that alone."""
    if other is None or pd.isna(row.parameters + other.parameters):
        return ""
    smaller, larger = sorted([row.parameters, other.parameters])
    if larger <= (1 + NOTABLE_SIZE_GAP) * smaller:
        return ""
    return f", with {row.parameters:,.0f} parameters against {other.parameters:,.0f}"


def _verdict(row: Row, baseline: Row | None, margin: float) -> str:
    if row.conclusion == "failed":
        return (
            f"{row.variant} failed to learn in {row.runs - row.learned - row.errors} of {row.runs - row.errors} runs."
        )
    if row.errors:
        return f"{row.variant} is untested: {row.errors} of {row.runs} runs ended in an error."
    if row.conclusion == "untested":
        against = f" against {row.baseline}" if row.place else ""
        return f"{row.variant} is untested{against}: {row.why_untested}."
    if _equals_the_baseline(row):
        return f"{row.variant} has the very same loss as {row.baseline} on every seed. Are they the same model?"
    places, sizes = decimals(margin), _sizes(row, baseline)
    gap = f"{row.difference:+.{places}f}, interval {row.low:+.{places}f} to {row.high:+.{places}f}"
    if row.conclusion == "equal":
        though = f", though measurably {'worse' if row.low > 0 else 'better'}" if row.low > 0 or row.high < 0 else ""
        return f"{row.variant} equals {row.baseline} within {margin:g}{though} ({gap}){sizes}."
    if row.conclusion == "undecided":
        seeds = f"Over {MOST_SEEDS:,}" if row.seeds_needed > MOST_SEEDS else f"About {row.seeds_needed:.0f}"
        return (
            f"{row.variant} against {row.baseline} is undecided ({gap}){sizes}. {seeds} seeds would settle it, "
            f"if the spread is as estimated from these {row.pairs:.0f}."
        )
    low, high = (row.low, row.high) if row.conclusion == "worse" else (-row.high, -row.low)
    amount = f"{abs(row.difference):.{places}f} nats (interval {low:.{places}f} to {high:.{places}f})"
    return f"{row.variant} is {row.conclusion} than {row.baseline} by {amount}{sizes}."


def _tuned_choices(rows: list[Row]) -> Iterator[str]:
    by_choice = grouped([row for row in rows if row.choice], "choice")
    if choices := [f"{choice} for {listed([row.variant for row in own])}" for choice, own in by_choice.items()]:
        yield f"The pilot chose {'; '.join(choices)}."


def _unshared_seeds(rows: list[Row], baseline: str) -> Iterator[str]:
    """There a difference need not be that of the two mean losses, nor even have its sign."""
    scored = {row.variant: row.runs - row.errors for row in rows}
    uneven = [row for row in rows if row.is_tested and row.pairs < max(scored[row.variant], scored[row.baseline])]
    if uneven:
        counts = some([f"{row.variant} {row.pairs:.0f}" for row in uneven], shown=8)
        yield f"A difference counts only the seeds shared with {baseline} ({counts}), but a mean loss counts all."


def _scope(rows: list[Row], detectable: list[float], places: int) -> str:
    least, most = f"{min(detectable):.{places}f}", f"{max(detectable):.{places}f}"
    size = least if least == most else f"{least} to {most}"
    reach = f"The test finds a true difference of {size} nats 80% of the time, and a smaller one less often."
    if not any(row.lr for row in rows):
        return reach
    rates = some([f"{row.variant} {row.lr:g}" for row in rows], shown=30)
    how = "was best on the seeds that score it" if any(row.rates > 1 for row in rows) else "it was given"
    if all(row.is_tuned for row in rows):
        how = "the pilot chose on other seeds"
    return f"Each variant was tested at the learning rate that {how}: {rates}. {reach}"


def _facts(row: Row, has_pairs: bool) -> Iterator[str]:
    beats = f"beats the counts of pairs{' in the pilot' if row.is_tuned else ''}"
    if has_pairs and pd.isna(row.lowest_lr):
        yield f"{beats} at no learning rate tried"
    elif has_pairs and row.lowest_lr == row.highest_lr:
        yield f"{beats} at the learning rate {row.lowest_lr:g}{_untried(row)}"
    elif has_pairs:
        yield f"{beats} at learning rates from {row.lowest_lr:g} to {row.highest_lr:g}{_untried(row)}"
    if pd.notna(row.parameters):
        yield f"has {row.parameters:,.0f} parameters"
    if pd.notna(row.muon_share):
        yield f"trains {row.muon_share:.0%} of its matrices' weights with Muon"
    if pd.notna(row.seconds):
        yield f"trains for {row.seconds:.1f} seconds a run"


def _untried(row: Row) -> str:
    """The range may go on where the search stopped."""
    lower, higher = row.lowest_lr == row.lowest_tried, row.highest_lr == row.highest_tried
    if lower and higher:
        return " (all that were tried)"
    if lower or higher:
        return f" (none {'lower' if lower else 'higher'} was tried)"
    return ""

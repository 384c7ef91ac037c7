"""One setting's answer, in plain sentences."""

import math
from collections.abc import Iterator

import pandas as pd

from ..analysis.records import RunRecord, SummaryRow, by_baseline, every_comparison
from ..analysis.statistics import MOST_SEEDS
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


def verdicts(rows: list[SummaryRow], margin: float) -> list[str]:
    """`rows` are the setting's rows of the summary, best first."""
    sentences, places = [], decimals(margin)
    by_name, against = {row.variant: row for row in rows}, by_baseline(rows)
    if any(row.learned for row in rows):
        sizes = _sizes(rows[0], by_name.get(rows[0].baseline))
        sentences.append(f"{rows[0].variant} has the lowest mean loss, {rows[0].loss:.{places}f}{sizes}.")
        for name in against:
            if (baseline := by_name.get(name)) and baseline.learned and baseline is not rows[0]:
                subject = f"The baseline, {name}," if len(against) == 1 else f"The baseline {name}"
                sentences[0] += f" {subject} has {baseline.loss:.{places}f}."
    elif any(pd.notna(row.loss) for row in rows):
        sentences.append("No variant learned.")
    for name, own in against.items():
        for conclusion in "better", "worse", "equal", "undecided", "failed", "untested":
            sentences += [_verdict(row, by_name.get(name), margin) for row in own if row.conclusion == conclusion]
    tested = [row for row in every_comparison(rows) if row.is_tested]
    if detectable := [row.detectable for row in tested if not _equals_the_baseline(row)]:
        sentences.append(_scope(rows, detectable, places))
    sentences += _tuned_choices(rows)
    for name, own in against.items():
        sentences += _unshared_seeds(own, "the baseline" if len(against) == 1 else name)
    return list(dict.fromkeys(sentences))  # A variant that failed has failed against every baseline.


def simpler_models(yardsticks: dict[str, float], with_one_block: str) -> list[str]:
    titles = {"one_block": f"{with_one_block} with one block"} | YARDSTICKS
    known = [f"{title} {yardsticks[name]:.3f}" for name, title in titles.items() if name in yardsticks]
    return [f"Simpler models have these losses: {', '.join(known)}."] if known else []


def still_in_the_pilot(runs: list[RunRecord]) -> list[str]:
    """For the runs of the variants that have no row in the summary."""
    sentences = []
    for variant in sorted({run.variant for run in runs}):
        errors = [run.error for run in runs if run.variant == variant and run.status == "failed"]
        reason = f"stopped at an error ({errors[0]})" if errors else "is unfinished"
        sentences.append(f"{variant} is untested: its pilot {reason}.")
    return sentences


def costs(rows: list[SummaryRow], yardsticks: dict[str, float]) -> list[str]:
    """For each variant, how much its rate matters and what it costs."""
    parts = {row.variant: list(_facts(row, "pairs" in yardsticks)) for row in rows if row.errors < row.runs}
    return [f"{variant} {listed(own)}." for variant, own in parts.items() if own]


def _equals_the_baseline(row: SummaryRow) -> bool:
    """Whether it has the baseline's loss on every seed."""
    return row.low == row.high == 0


def _sizes(row: SummaryRow, other: SummaryRow | None) -> str:
    """Says so if two variants are not of one size, because the larger may lead for that alone."""
    if other is None or not (row.parameters and other.parameters):
        return ""
    smaller, larger = sorted([row.parameters, other.parameters])
    if larger <= (1 + NOTABLE_SIZE_GAP) * smaller:
        return ""
    return f", with {row.parameters:,} parameters against {other.parameters:,}"


def _verdict(row: SummaryRow, baseline: SummaryRow | None, margin: float) -> str:
    if row.conclusion == "failed":
        return (
            f"{row.variant} failed to learn in {row.runs - row.learned - row.errors} of {row.runs - row.errors} runs."
        )
    if row.errors:
        return f"{row.variant} is untested: {row.errors} of {row.runs} runs ended in an error."
    if row.conclusion == "untested":
        against = f" against {row.baseline}" if row.baseline_place else ""
        return f"{row.variant} is untested{against}: {row.why_untested}."
    if _equals_the_baseline(row):
        return f"{row.variant} has the very same loss as {row.baseline} on every seed. Are they the same model?"
    places, sizes = decimals(margin), _sizes(row, baseline)
    gap = f"{row.difference:+.{places}f}, interval {row.low:+.{places}f} to {row.high:+.{places}f}"
    if row.conclusion == "equal":
        though = f", though measurably {'worse' if row.low > 0 else 'better'}" if row.low > 0 or row.high < 0 else ""
        return f"{row.variant} equals {row.baseline} within {margin:g}{though} ({gap}){sizes}."
    if row.conclusion == "undecided":
        seeds = f"Over {MOST_SEEDS:,}" if (row.seeds_needed or 0) > MOST_SEEDS else f"About {row.seeds_needed}"
        return (
            f"{row.variant} against {row.baseline} is undecided ({gap}){sizes}. {seeds} seeds would settle it, "
            f"if the spread is as estimated from these {row.pairs:.0f}."
        )
    low, high = (row.low, row.high) if row.conclusion == "worse" else (-row.high, -row.low)
    amount = f"{abs(row.difference):.{places}f} nats (interval {low:.{places}f} to {high:.{places}f})"
    return f"{row.variant} is {row.conclusion} than {row.baseline} by {amount}{sizes}."


def _tuned_choices(rows: list[SummaryRow]) -> Iterator[str]:
    variants_of: dict[str, list[str]] = {}
    for row in rows:
        if row.example.choice:
            variants_of.setdefault(row.example.choice, []).append(row.variant)
    if choices := [f"{choice} for {listed(variants)}" for choice, variants in variants_of.items()]:
        yield f"The pilot chose {'; '.join(choices)}."


def _unshared_seeds(rows: list[SummaryRow], baseline: str) -> Iterator[str]:
    """There a difference need not be that of the two mean losses, nor even have its sign."""
    scored = {row.variant: row.runs - row.errors for row in rows}
    uneven = [row for row in rows if row.is_tested and row.pairs < max(scored[row.variant], scored[row.baseline])]
    if uneven:
        counts = some([f"{row.variant} {row.pairs:.0f}" for row in uneven], shown=8)
        yield f"A difference counts only the seeds shared with {baseline} ({counts}), but a mean loss counts all."


def _scope(rows: list[SummaryRow], detectable: list[float], places: int) -> str:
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


def _facts(row: SummaryRow, has_pairs: bool) -> Iterator[str]:
    if has_pairs and pd.isna(row.lowest_lr):
        yield "beats the counts of pairs at no learning rate tried"
    elif has_pairs and row.lowest_lr == row.highest_lr:
        yield f"beats the counts of pairs at the learning rate {row.lowest_lr:g}{_untried(row)}"
    elif has_pairs:
        yield f"beats the counts of pairs at learning rates from {row.lowest_lr:g} to {row.highest_lr:g}{_untried(row)}"
    if pd.notna(row.parameters):
        yield f"has {row.parameters:,} parameters"
    if row.example.muon_share is not None:
        yield f"trains {row.example.muon_share:.0%} of its matrices' weights with Muon"
    if pd.notna(row.seconds):
        yield f"takes {row.seconds:.1f} seconds a run"


def _untried(row: SummaryRow) -> str:
    """The range may go on where the search stopped."""
    lower, higher = row.lowest_lr == row.lowest_tried, row.highest_lr == row.highest_tried
    if lower and higher:
        return " (all that were tried)"
    if lower or higher:
        return f" (none {'lower' if lower else 'higher'} was tried)"
    return ""

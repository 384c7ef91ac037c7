"""One setting's answer, in plain sentences."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..analysis.statistics import MOST_SEEDS
from ..display import some

YARDSTICKS = {
    "one_block": "the baseline with one block",
    "triples": "counts of triples",
    "pairs": "counts of pairs",
    "frequencies": "frequencies",
}


def decimals(margin: float) -> int:
    """Enough to show a tenth of the margin."""
    return max(3, 1 - math.floor(math.log10(margin)))


def verdicts(rows: list[Any], yardsticks: dict[str, float], margin: float) -> list[str]:
    """`rows` are the setting's rows of the summary, best first."""
    sentences, places = [], decimals(margin)
    if any(row.learned for row in rows):
        sentences.append(f"{rows[0].variant} has the lowest mean loss, {rows[0].loss:.{places}f}.")
        for row in rows[1:]:
            if row.variant == row.baseline and row.learned:
                sentences[0] += f" The baseline, {row.variant}, has {row.loss:.{places}f}."
    elif any(pd.notna(row.loss) for row in rows):
        sentences.append("No variant learned.")
    for conclusion in "better", "worse", "equal", "undecided", "failed", "untested":
        sentences += [_verdict(row, margin) for row in rows if row.conclusion == conclusion]
    if detectable := [row.detectable for row in rows if pd.notna(row.p) and not _is_twin(row)]:
        sentences.append(_scope(rows, detectable, places))
    sentences += _unshared_seeds(rows)
    if known := [f"{title} {yardsticks[name]:.3f}" for name, title in YARDSTICKS.items() if name in yardsticks]:
        sentences.append(f"Yardsticks: {', '.join(known)}.")
    return sentences


def still_in_the_pilot(runs: pd.DataFrame) -> list[str]:
    """For the runs of the variants that have no row in the summary."""
    sentences = []
    for variant, own in runs.groupby("variant"):
        errors = own.error[own.status == "failed"]
        reason = f"stopped at an error ({errors.iloc[0]})" if len(errors) else "is unfinished"
        sentences.append(f"{variant} is untested: its pilot {reason}.")
    return sentences


def costs(rows: list[Any], yardsticks: dict[str, float]) -> list[str]:
    """For each variant, how much its rate matters and what it costs."""
    parts = {row.variant: list(_facts(row, "pairs" in yardsticks)) for row in rows if row.errors < row.runs}
    return [f"{variant} {_listed(own)}." for variant, own in parts.items() if own]


def _is_twin(row: Any) -> bool:
    """Whether it has the baseline's loss on every seed."""
    return row.low == row.high == 0


def _verdict(row: Any, margin: float) -> str:
    if row.conclusion == "failed":
        return (
            f"{row.variant} failed to learn in {row.runs - row.learned - row.errors} of {row.runs - row.errors} runs."
        )
    if row.errors:
        return f"{row.variant} is untested: {row.errors} of {row.runs} runs ended in an error."
    if row.conclusion == "untested":
        return f"{row.variant} is {row.verdict}."
    if _is_twin(row):
        return f"{row.variant} has the very same loss as {row.baseline} on every seed. Are they the same model?"
    places = decimals(margin)
    gap = f"{row.difference:+.{places}f}, interval {row.low:+.{places}f} to {row.high:+.{places}f}"
    if row.conclusion == "equal":
        though = f", though measurably {row.verdict}" if row.low > 0 or row.high < 0 else ""
        return f"{row.variant} equals {row.baseline} within {margin:g}{though} ({gap})."
    if row.conclusion == "undecided":
        seeds = f"Over {MOST_SEEDS:,}" if row.seeds_needed > MOST_SEEDS else f"About {row.seeds_needed}"
        if row.verdict in ("better", "worse"):
            gap += f"; Holm's keener test calls it {row.verdict}"
        return f"{row.variant} against {row.baseline} is undecided ({gap}). {seeds} seeds would settle it."
    low, high = (row.low, row.high) if row.conclusion == "worse" else (-row.high, -row.low)
    amount = f"{abs(row.difference):.{places}f} nats (interval {low:.{places}f} to {high:.{places}f})"
    return f"{row.variant} is {row.conclusion} than {row.baseline} by {amount}."


def _unshared_seeds(rows: list[Any]) -> Iterator[str]:
    """There a difference need not be that of the two mean losses, nor even have its sign."""
    scored = {row.variant: row.runs - row.errors for row in rows}
    uneven = [row for row in rows if pd.notna(row.p) and row.pairs < max(scored[row.variant], scored[row.baseline])]
    if uneven:
        counts = some([f"{row.variant} {row.pairs:.0f}" for row in uneven], shown=8)
        yield f"A difference counts only the seeds shared with the baseline ({counts}), but a mean loss counts all."


def _scope(rows: list[Any], detectable: list[float], places: int) -> str:
    least, most = f"{min(detectable):.{places}f}", f"{max(detectable):.{places}f}"
    reach = f"The smallest difference that could be detected is {least if least == most else f'{least} to {most}'}."
    if not any(row.lr for row in rows):
        return reach
    rates = ", ".join(f"{row.variant} {row.lr:g}" for row in rows)
    how = "chosen on the seeds that score them" if any(row.rates > 1 for row in rows) else "given"
    if all(row.tuned for row in rows):
        how = "chosen by the pilot on seeds of its own"
    return f"These verdicts are about the rates {how}: {rates}. {reach}"


def _facts(row: Any, has_pairs: bool) -> Iterator[str]:
    if has_pairs and pd.isna(row.lowest_lr):
        yield "beats the pairs at no rate tried"
    elif has_pairs and row.lowest_lr == row.highest_lr:
        yield f"beats the pairs at the rate {row.lowest_lr:g}{_untried(row)}"
    elif has_pairs:
        yield f"beats the pairs at rates from {row.lowest_lr:g} to {row.highest_lr:g}{_untried(row)}"
    if pd.notna(row.parameters):
        yield f"has {row.parameters:,} parameters"
    if pd.notna(row.seconds):
        yield f"takes {row.seconds:.1f} seconds a run"


def _listed(parts: list[str]) -> str:
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def _untried(row: Any) -> str:
    """The range may go on where the search stopped."""
    lower, higher = row.lowest_lr == row.lowest_tried, row.highest_lr == row.highest_tried
    if lower and higher:
        return " (all that were tried)"
    if lower or higher:
        return f" (none {'lower' if lower else 'higher'} was tried)"
    return ""

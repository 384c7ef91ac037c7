"""The statistics of a sweep: each variant at its best rate, against a baseline, paired by seed."""

import bisect
import functools
import math
import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from .records import Conclusion, SummaryRow, by_setting, every_comparison

ALPHA, POWER, MOST_SEEDS = 0.05, 0.8, 1000
COLUMNS = "setting variant lr learned runs loss spread sensitivity rates at_edge baseline difference low high p"

Scores = dict[int, float]
"""One cell's scores, by seed."""


def scored(runs: pd.DataFrame) -> pd.DataFrame:
    """No run scores worse than its initial loss, and a diverged one scores that. A failed run has no score."""
    score = runs[["val_loss", "initial_loss"]].min(axis=1)
    # A run without a finite initial loss takes the sweep's worst, or in a user's table 1 above its worst loss.
    worst = runs.initial_loss.max() if runs.initial_loss.count() else runs.val_loss.max() + 1
    score = score.mask(score.isna() & (runs.status == "diverged"), worst)
    return runs.assign(score=score, learned=runs.status == "learned", errors=runs.status == "failed")


def cells(runs: pd.DataFrame) -> pd.DataFrame:
    """One row for each setting, variant and rate."""
    grouped = scored(runs).groupby(["setting", "variant", "lr"], sort=False)
    return grouped.agg(
        loss=("score", "mean"),
        spread=("score", "std"),
        learned=("learned", "sum"),
        runs=("seed", "size"),
        errors=("errors", "sum"),
    ).reset_index()


def summarize(runs: pd.DataFrame, *chosen_baselines: str) -> pd.DataFrame:
    """One row for each setting, baseline and variant, best first. A baseline has no row against a later one."""
    scores, differences = _scores(runs), {}
    rows: list[dict[str, Any]] = []
    for setting, table in _at_best_rates(runs, scores).groupby("setting", sort=False):
        own = {row["variant"]: row for row in table.sort_values("loss", kind="stable").to_dict("records")}
        baselines = list(dict.fromkeys(_baseline_among(list(own), chosen) for chosen in chosen_baselines))
        for place, baseline in enumerate(baselines):
            base = own.get(baseline)
            for variant in (variant for variant in own if variant not in baselines[:place]):
                row = own[variant] | {"baseline": baseline, "baseline_place": place}
                if base is None:
                    row["why_untested"] = "no baseline here"
                elif variant != baseline:
                    paired = _paired(scores[setting, variant, row["lr"]], scores[setting, baseline, base["lr"]])
                    row["difference"] = paired.mean() if len(paired) else math.nan
                    row["pairs"] = len(paired)
                    row["why_untested"] = _why_untested(row, base, paired)
                    if not row["why_untested"]:
                        differences[len(rows)] = paired
                rows.append(row)

    for index, paired in differences.items():
        rows[index] |= paired_test(paired, len(differences))
    unpublished = ["pairs", "errors", "baseline_place", "why_untested"]
    return pd.DataFrame(rows, columns=[*COLUMNS.split(), "detectable", *unpublished])


def _baseline_among(variants: list[str], chosen: str) -> str:
    """An architecture with a norm of its own has variants that are named by their ordering alone."""

    def without_norm(name: str) -> str:
        return re.sub(r"/[^\[]*", "", name, count=1)

    names = [chosen, without_norm(chosen), chosen.partition("/")[0]]
    names += sorted(name for name in variants if without_norm(name) == chosen)
    return next((name for name in names if name in variants), chosen)


def tested_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """All the runs of a plain grid. Where a pilot chose the rate, the fresh seeds at that rate."""
    return runs[(runs.role == "test") & (runs.chosen_lr.isna() | (runs.lr == runs.chosen_lr))]


def searched_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs on which a rate was chosen."""
    return runs[(runs.role == "pilot") | runs.chosen_lr.isna()]


def _at_best_rates(runs: pd.DataFrame, scores: dict[tuple[str, str, float], Scores]) -> pd.DataFrame:
    """Each variant's best tested cell, with what the search for its rate showed."""
    keys = ["setting", "variant"]
    by_rate: dict[tuple[str, str], dict[float, Scores]] = {}
    for (setting, variant, rate), own in scores.items():
        by_rate.setdefault((setting, variant), {})[rate] = own
    chosen = [(*names, _best_rate(own)) for names, own in by_rate.items()]
    best = cells(tested_runs(runs))
    best = best[best.set_index([*keys, "lr"]).index.isin(chosen)]
    searched = cells(searched_runs(runs)).groupby(keys, as_index=False)
    search = searched.agg(
        mean=("loss", "mean"), least=("loss", "min"), rates=("lr", "size"), first=("lr", "min"), last=("lr", "max")
    )
    table = best.merge(search, how="left")
    at_an_end = (table.lr == table["first"]) | (table.lr == table["last"])
    return table.assign(sensitivity=table["mean"] - table.least, at_edge=at_an_end & (table.rates > 1))


def _best_rate(by_rate: dict[float, Scores]) -> float:
    """Rates meet on the seeds that they share, or a rate that had only a lucky seed would beat one that had more."""
    best, *others = sorted(by_rate, key=lambda rate: -len(by_rate[rate]))
    for rate in others:
        own, leading = by_rate[rate], by_rate[best]
        if own and _mean_beside(own, leading) < _mean_beside(leading, own):
            best = rate
    return best


def _mean_beside(own: Scores, other: Scores) -> float:
    """Over the seeds that both have, or over all if they share none."""
    seeds = sorted(own.keys() & other.keys()) or list(own)
    return np.array([own[seed] for seed in seeds]).mean()


def _scores(runs: pd.DataFrame) -> dict[tuple[str, str, float], Scores]:
    found: dict[tuple[str, str, float], Scores] = {}
    for run in scored(tested_runs(runs))[["setting", "variant", "lr", "seed", "score"]].itertuples():
        cell = found.setdefault((run.setting, run.variant, run.lr), {})
        if not math.isnan(run.score):
            cell[run.seed] = run.score
    return found


def _paired(own: Scores, other: Scores) -> np.ndarray:
    return np.array([own[seed] - other[seed] for seed in sorted(own.keys() & other.keys())])


def _why_untested(row: dict[str, Any], base: dict[str, Any], paired: np.ndarray) -> str | None:
    if row["learned"] < row["runs"]:
        return "not every run learned"
    if base["learned"] < base["runs"]:
        return "not every baseline run learned"
    return "needs 2 shared seeds" if len(paired) < 2 else None


def paired_test(differences: np.ndarray, comparisons: int) -> dict[str, float]:
    """Student's paired test. The interval and the detectable difference hold for all `comparisons` at once."""
    mean, error = differences.mean(), _standard_error(differences)
    critical, shift = _critical_values(len(differences), comparisons)
    return {
        "p": _p_value(differences),
        "low": mean - critical * error,
        "high": mean + critical * error,
        "detectable": shift * error,
    }


def _standard_error(differences: np.ndarray) -> float:
    return differences.std(ddof=1) / math.sqrt(len(differences))


def _p_value(differences: np.ndarray) -> float:
    mean, error = differences.mean(), _standard_error(differences)
    return 2 * special.stdtr(len(differences) - 1, -abs(mean) / error) if error else float(mean == 0)


@functools.cache
def _critical_values(seeds: int, comparisons: int) -> tuple[float, float]:
    """In standard errors: the difference that passes the test, and the true one that passes it with `POWER`."""
    critical = stats.t.isf(ALPHA / comparisons / 2, seeds - 1)
    # The square of a noncentral t is a noncentral F, which covers both tails.
    shift = optimize.brentq(lambda d: stats.ncf.sf(critical**2, 1, seeds - 1, d**2) - POWER, 0.1, 2 * critical + 2)
    return critical, shift


def conclusion(row: SummaryRow, margin: float) -> Conclusion:
    """What a row's interval allows us to say. A difference that lies within the margin counts as none."""
    if row.learned + row.errors < row.runs:
        return "failed"
    if pd.isna(row.p):
        return "baseline" if row.variant == row.baseline and not row.errors else "untested"
    if -margin <= row.low and row.high <= margin:
        return "equal"
    if row.high < 0:
        return "better"
    return "worse" if row.low > 0 else "undecided"


def seeds_needed(row: SummaryRow, comparisons: int, margin: float) -> int:
    """How many would, with `POWER`, show the difference or show it within the margin, if it and its spread stay."""
    seeds = int(row.pairs)
    spread = row.detectable / _critical_values(seeds, comparisons)[1] * math.sqrt(seeds)

    def enough(count: int) -> bool:
        return _chance_to_settle(abs(row.difference), spread, count, comparisons, margin) >= POWER

    counts = range(seeds + 1, MOST_SEEDS + 1)
    return counts.start + bisect.bisect_left(counts, True, key=enough)


def _chance_to_settle(difference: float, spread: float, seeds: int, comparisons: int, margin: float) -> float:
    """The chance that the interval lies within the margin at both ends, or else excludes 0.

    An interval on the wrong side of 0 counts against it, so that luck alone adds nothing.
    """
    error, quantiles = spread / math.sqrt(seeds), (np.arange(200) + 0.5) / 200
    estimated_errors = error * np.sqrt(special.chdtri(seeds - 1, quantiles) / (seeds - 1))
    half_widths = _critical_values(seeds, comparisons)[0] * estimated_errors
    room = np.maximum(margin - half_widths, 0)

    def above(limits: np.ndarray) -> np.ndarray:
        return special.ndtr((difference - limits) / error)

    beyond = np.maximum(half_widths, room)
    return float(np.mean(above(-room) - above(room) + above(beyond) - (1 - above(-beyond))))


def distinguishable_gaps(runs: pd.DataFrame, summary: list[SummaryRow]) -> dict[str, dict[tuple[str, str], float]]:
    """By setting, the lead of one variant over another wherever it passes the bar that the verdicts had to pass."""
    bar = ALPHA / max(sum(row.is_tested for row in every_comparison(summary)), 1)
    scores = _scores(runs)
    gaps: dict[str, dict[tuple[str, str], float]] = {row.setting: {} for row in summary}
    for setting, rows in by_setting([row for row in summary if row.learned == row.runs]).items():
        table = pd.DataFrame([scores[setting, row.variant, row.lr] for row in rows]).to_numpy()  # NaN for no run.
        for one, own in zip(rows, table, strict=True):
            lead, p = _paired_with_each(table - own)
            for other in np.flatnonzero((lead > 0) & (p <= bar)):
                gaps[setting][one.variant, rows[other].variant] = lead[other]
    return gaps


def _paired_with_each(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mean and p-value, over the seeds that it has. With fewer than two, the p-value is NaN."""
    seeds = np.isfinite(differences).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(differences, 1) / seeds
        error = np.sqrt(np.nansum((differences - mean[:, None]) ** 2, 1) / (seeds - 1) / seeds)
        return mean, 2 * special.stdtr(seeds - 1, -np.abs(mean) / error)

"""The statistics of a sweep: each variant at its best rate, against a baseline, paired by seed."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, stats

ALPHA, POWER = 0.05, 0.8


def scored(runs: pd.DataFrame) -> pd.DataFrame:
    """No run scores worse than its initial loss, and a diverged one scores that. A failed run has no score."""
    score = runs[["val_loss", "initial_loss"]].min(axis=1)
    # A model that was not finite even at the start takes the sweep's worst initial loss.
    score = score.mask(score.isna() & (runs.status == "diverged"), runs.initial_loss.max())
    return runs.assign(score=score, learned=runs.status == "learned")


def cells(runs: pd.DataFrame) -> pd.DataFrame:
    """One row for each setting, variant and rate."""
    grouped = scored(runs).groupby(["setting", "variant", "lr"], sort=False)
    return grouped.agg(
        loss=("score", "mean"), spread=("score", "std"), learned=("learned", "sum"), runs=("seed", "size")
    ).reset_index()


def summarize(runs: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """One row for each setting and variant, best first."""
    by_seed = scored(runs).set_index(["setting", "variant", "lr", "seed"]).score.sort_index()
    rows: list[dict[str, Any]] = []
    differences = {}
    for setting, table in cells(runs).groupby("setting", sort=False):
        best = table.sort_values("loss", kind="stable").drop_duplicates("variant").set_index("variant", drop=False)
        for variant, cell in best.iterrows():
            rates = table[table.variant == variant]
            row = {**cell, "sensitivity": (rates.loss - cell.loss).mean(), "rates": len(rates), "baseline": baseline}
            row["at_edge"] = len(rates) > 1 and cell.lr in (rates.lr.min(), rates.lr.max())
            if variant == baseline:
                row["verdict"] = "baseline"
            elif baseline not in best.index:
                row["verdict"] = "untested: no baseline here"
            else:
                base = best.loc[baseline]
                paired = (by_seed[setting, variant, cell.lr] - by_seed[setting, baseline, base.lr]).dropna()
                row["difference"] = paired.mean()
                if cell.learned < cell.runs:
                    row["verdict"] = "untested: not every run learned"
                elif base.learned < base.runs:
                    row["verdict"] = "untested: not every baseline run learned"
                elif len(paired) < 2:
                    row["verdict"] = "untested: needs 2 shared seeds"
                else:
                    differences[len(rows)] = paired.to_numpy()
            rows.append(row)

    tests = [paired_test(values, len(differences)) for values in differences.values()]
    for index, test, corrected in zip(differences, tests, holm([test["p"] for test in tests]), strict=True):
        direction = "better" if rows[index]["difference"] < 0 else "worse"
        rows[index] |= test | {
            "p_holm": corrected,
            "verdict": direction if corrected < ALPHA else "not distinguishable",
        }
    columns = "setting variant lr learned runs loss spread sensitivity rates at_edge baseline difference low high"
    return pd.DataFrame(rows, columns=[*columns.split(), "p", "p_holm", "detectable", "verdict"])


def paired_test(differences: np.ndarray, comparisons: int) -> dict[str, float]:
    """Student's paired test. The interval and the detectable difference hold for all `comparisons` at once."""
    mean, freedom = differences.mean(), len(differences) - 1
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    p = 2 * stats.t.sf(abs(mean) / error, freedom) if error else float(mean == 0)
    critical = stats.t.isf(ALPHA / comparisons / 2, freedom)
    # The square of a noncentral t is a noncentral F, which covers both tails.
    shift = optimize.brentq(lambda d: stats.ncf.sf(critical**2, 1, freedom, d**2) - POWER, 0.1, 2 * critical + 2)
    return {"p": p, "low": mean - critical * error, "high": mean + critical * error, "detectable": shift * error}


def holm(p_values: list[float]) -> np.ndarray:
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1)


def cautions(runs: pd.DataFrame, summary: pd.DataFrame) -> list[str]:
    """What a reader must know before trusting the summary."""
    notes = []
    if failed := (runs.status == "failed").sum():
        notes.append(f"{failed} of {len(runs)} runs failed with an error and have no loss. runs.csv gives each error.")
    for setting, rows in summary.groupby("setting", sort=False):
        if edge := [f"{row.variant} ({row.lr:g})" for row in rows.itertuples() if row.at_edge]:
            notes.append(f"With {setting}, the best rate is at the grid's edge for {', '.join(edge)}. Widen optim.lr.")
    if (summary.rates == 1).any():
        notes.append("Where only one rate was tried, it may suit one variant more than another.")
    losses = summary.pivot(index="variant", columns="setting", values="loss")
    values = dict(zip(runs.setting, runs.setting_values, strict=True))
    for first, second in itertools.combinations(values, 2):
        changed = [key for key in values[first] if values[first][key] != values[second][key]]
        gaps = {(a, b): losses.loc[b] - losses.loc[a] for a, b in itertools.permutations(losses.index, 2)}
        flips = {pair: gap for pair, gap in gaps.items() if gap[first] > 0 > gap[second]}
        if flips and (len(changed) == 1 or len(values) == 2):
            (a, b), gap = max(flips.items(), key=lambda flip: min(flip[1][first], -flip[1][second]))
            notes.append(
                f"The ranking flips with {' and '.join(changed)} for {len(flips)} of {len(gaps) // 2} pairs. "
                f"Most of all, {a} leads {b} by {gap[first]:.3f} with {first}, "
                f"and trails it by {-gap[second]:.3f} with {second}."
            )
    return notes

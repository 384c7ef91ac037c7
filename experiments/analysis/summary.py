"""Groups a study's runs: each variant at its best rate, against each baseline, paired by seed.

A run's `score` stands in for its loss wherever a rate is chosen. Every mean that is published is one of true losses,
and is NaN if a run diverged.
"""

import math

import pandas as pd

from . import baselines, pilot, statistics
from .study import Row, Study, grouped

KEYS = ["setting", "variant"]
EXAMPLE = ["settings", "setting_values", "variant_values", "arguments", "choice", "chosen_lr", "muon_share"]
"""The columns that a variant takes from one of its tested runs."""
Yardsticks = dict[str, dict[str, float]]
"""By setting, the losses of the simplest things that could match a result."""


def scored(runs: pd.DataFrame) -> pd.DataFrame:
    """No run scores worse than its initial loss, and a diverged one scores that. A failed run has no score."""
    score = runs[["val_loss", "initial_loss"]].min(axis=1)
    # A run without a finite initial loss takes the sweep's worst, or in a user's table 1 above its worst loss.
    worst = runs.initial_loss.max() if runs.initial_loss.count() else runs.val_loss.max() + 1
    flags = {name: runs.status == name for name in ("learned", "diverged")} | {"errors": runs.status == "failed"}
    return runs.assign(score=score.mask(score.isna() & flags["diverged"], worst), **flags)


def tested(runs: pd.DataFrame) -> pd.DataFrame:
    """All the runs of a plain grid. Where a pilot chose the rate, the fresh seeds at that rate."""
    return runs[(runs.stage == "test") & (runs.chosen_lr.isna() | (runs.lr == runs.chosen_lr))]


def tried(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs on which a rate was chosen."""
    return runs[(runs.stage == "pilot") | runs.chosen_lr.isna()]


def cells(runs: pd.DataFrame, keys: list[str] = KEYS) -> pd.DataFrame:
    """One row for each rate of each variant in each setting."""
    counts = {name: (name, "sum") for name in ("learned", "diverged", "errors")}
    means = {"loss": ("val_loss", "mean"), "spread": ("val_loss", "std"), "runs": ("seed", "size")}
    table = scored(runs).groupby([*keys, "lr"], sort=False).agg(**means, **counts).reset_index()
    table.loc[table.diverged > 0, ["loss", "spread"]] = math.nan
    return table


def with_one_block(study: Study) -> pd.DataFrame:
    """By setting, the `variant` that was also tested with one block, and that `loss`. It may be an earlier baseline."""
    shallow = cells(tested(study.runs[~study.runs.is_passed_over]), ["search"]).query("errors < runs")
    deep = study.searched.loc[study.searched.one_block != "", ["setting", "variant", "one_block"]]
    deep = deep.merge(shallow, left_on="one_block", right_on="search")
    deep = deep.sort_values("variant", key=lambda own: own != study.baselines[0], kind="stable")
    return deep.drop_duplicates("setting").set_index("setting")


def yardsticks(study: Study) -> Yardsticks:
    frequencies = study.searched.groupby("setting", sort=False).frequency_loss.last().dropna()
    found = {setting: {"frequencies": loss} for setting, loss in frequencies.items()}
    found |= {setting: dict(study.texts[setting].count_losses) for setting in study.settings if setting in study.texts}
    for setting, loss in with_one_block(study).loss.dropna().items():
        found.setdefault(setting, {})["one_block"] = loss
    return found


def summarize(study: Study, yardsticks: Yardsticks, margin: float) -> pd.DataFrame:
    """One row for each setting, variant and baseline, best first. docs/experiments.md defines the columns."""
    runs = scored(study.compared)
    best = _at_best_rates(tested(runs))
    costs = best.groupby(KEYS).agg(parameters=("parameters", "first"), seconds=("seconds", "median")).reset_index()
    table = cells(best).merge(costs).merge(best.drop_duplicates(KEYS)[KEYS + EXAMPLE])
    table = table.merge(_searches(runs), how="left").assign(order=pd.factorize(table.setting)[0])
    table["at_edge"] = ((table.lr == table.lowest_tried) | (table.lr == table.highest_tried)) & (table.rates > 1)
    shallow = with_one_block(study).variant
    table = table.assign(is_tuned=table.chosen_lr.notna(), has_one_block=table.variant == table.setting.map(shallow))
    table = _against(table.sort_values(["order", "loss"]), best, study.baselines)

    comparisons, trials, rows = int(table.is_tested.sum()), _trials(tried(runs)), []
    for row in table.itertuples():
        own, limit = trials.get((row.setting, row.variant), {}), yardsticks.get(row.setting, {}).get("pairs", -math.inf)
        rates = row.lr in own and pilot.beside_a_cliff(own, row.lr), *pilot.rates_below(own, limit)
        rows.append((*rates, *statistics.verdict(row, comparisons, margin)))
    added = pd.DataFrame(rows, columns=["cliff", "lowest_lr", "highest_lr", *statistics.Verdict._fields])
    return table.join(added)


def _at_best_rates(runs: pd.DataFrame) -> pd.DataFrame:
    by_rate: dict[tuple[str, str], dict[float, dict[int, float]]] = {}
    for run in runs[[*KEYS, "lr", "seed", "score"]].itertuples():
        scores = by_rate.setdefault((run.setting, run.variant), {}).setdefault(run.lr, {})
        scores |= {} if math.isnan(run.score) else {run.seed: run.score}
    chosen = [(*names, statistics.best_rate(own)) for names, own in by_rate.items()]
    return runs[runs.set_index([*KEYS, "lr"]).index.isin(chosen)]


def _searches(runs: pd.DataFrame) -> pd.DataFrame:
    """What the search for each variant's rate showed."""
    by_variant = cells(tried(runs)).groupby(KEYS)
    table = by_variant.agg(rates=("lr", "size"), lowest_tried=("lr", "min"), highest_tried=("lr", "max"))
    excess = by_variant.loss.mean() - by_variant.loss.min()
    return table.assign(sensitivity=excess.where(by_variant.diverged.sum() == 0)).reset_index()


def _against(table: pd.DataFrame, runs: pd.DataFrame, chosen: list[str]) -> pd.DataFrame:
    """Each row once for each baseline of its setting. Two baselines are compared once, against the earlier."""
    places = {
        (setting, name): place
        for setting, rows in grouped(table[KEYS], "setting").items()
        for place, name in enumerate(baselines.in_setting(chosen, [row.variant for row in rows]))
    }
    against = pd.DataFrame([(*key, place) for key, place in places.items()], columns=["setting", "baseline", "place"])
    base = table.assign(baseline=table.variant, baseline_learned=table.learned == table.runs)
    table = table.merge(against).merge(base[["setting", "baseline", "baseline_learned"]], how="left")
    table = table.loc[[places.get((row.setting, row.variant), row.place) >= row.place for row in table.itertuples()]]

    losses = runs.loc[~runs.errors, [*KEYS, "seed", "val_loss"]]
    pairs = losses.merge(against).merge(losses.rename(columns={"variant": "baseline", "val_loss": "baseline_loss"}))
    pairs = pairs[pairs.variant != pairs.baseline].assign(gap=lambda own: own.val_loss - own.baseline_loss)
    paired = pairs.groupby([*KEYS, "baseline"]).gap.agg(difference="mean", scatter="std", pairs="size", finite="count")
    paired["difference"] = paired.difference.where(paired.finite == paired.pairs)
    table = table.merge(paired.reset_index(), how="left")
    table["why_untested"] = [_why_untested(row) for row in table.itertuples()]
    return table.assign(is_tested=(table.why_untested == "") & (table.variant != table.baseline))


def _why_untested(row: Row) -> str:
    reasons = {
        "no baseline here": pd.isna(row.baseline_learned),
        "not every run learned": row.learned < row.runs,
        "not every baseline run learned": not row.baseline_learned,
        "needs 2 shared seeds": not row.pairs >= 2,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _trials(runs: pd.DataFrame) -> dict[tuple[str, str], pilot.Trials]:
    """A pilot's runs, or else those of a grid."""
    found: dict[tuple[str, str], pilot.Trials] = {}
    for run in runs.loc[~runs.errors, [*KEYS, "lr", "score", "learned"]].itertuples():
        found.setdefault((run.setting, run.variant), {}).setdefault(run.lr, []).append(
            pilot.Trial(run.score, run.learned)
        )
    return found

"""With 3 seeds Student's t has 2 degrees of freedom and closed forms, so these expectations need no SciPy."""

import math

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.analysis import summary as summaries
from blocks.experiments.analysis.statistics import paired_test
from blocks.experiments.analysis.study import Study, table_of
from blocks.experiments.report.cautions import for_setting
from scipy import stats


def summarize(table, baseline):
    return summaries.summarize(Study(table_of(table.to_dict("records")), [baseline]), {}, 0.02)


def runs(losses, setting="xavier"):
    """`losses` maps (variant, rate) to each seed's loss. None diverged, and above 3 collapsed."""
    return pd.DataFrame(
        {
            "setting": setting,
            "variant": variant,
            "lr": lr,
            "seed": seed,
            "val_loss": math.nan if loss is None else loss,
            "initial_loss": 5.0,
            "status": "diverged" if loss is None else "collapsed" if loss > 3 else "learned",
        }
        for (variant, lr), values in losses.items()
        for seed, loss in enumerate(values)
    )


CASE = {
    ("base", 1): [2.5, 2.6, 2.7],
    ("base", 2): [2.0, 2.1, 2.2],
    ("base", 3): [None, 3.3, 9.0],
    ("good", 1): [1.91, 2.0, 2.09],  # Differences -0.09, -0.10, -0.11.
    ("good", 2): [2.3, 2.3, 2.3],
    ("noisy", 2): [2.1, 2.3, 2.5],  # Differences 0.1, 0.2, 0.3.
    ("shaky", 2): [1.0, 1.0, None],
}


@pytest.mark.parametrize(
    "losses, best",
    [
        ({1: [2.30], 2: [2.28, 2.33, 2.32], 3: [2.5]}, 2),  # More seeds at the winner of a scan on one.
        ({1: [2.27], 2: [2.28, 2.23, 2.22]}, 1),
        ({1: [2.0, None, None], 2: [2.1, 2.1, 2.1], 3: [2.2]}, 2),
    ],
)
def test_rates_meet_on_the_seeds_that_they_share(losses, best):
    assert list(summarize(runs({("base", rate): own for rate, own in losses.items()}), "base").lr) == [best]


def test_a_case_worked_by_hand():
    summary = summarize(runs(CASE).sample(frac=1, random_state=0), "base").set_index("variant")
    base, good, noisy, shaky = (summary.loc[name] for name in ("base", "good", "noisy", "shaky"))
    assert list(summary.index) == ["good", "base", "noisy", "shaky"]
    assert (base.lr, base.loss, base.spread) == pytest.approx((2, 2.1, 0.1))
    assert good.sensitivity == pytest.approx(0.3 / 2)
    assert math.isnan(base.sensitivity)  # It diverged at one rate.

    p_good, p_noisy = 1 - math.sqrt(300 / 302), 1 - math.sqrt(12 / 14)  # p = 1 - t / sqrt(t^2 + 2)
    assert (good.difference, good.p) == pytest.approx((-0.1, p_good))
    assert (noisy.difference, noisy.p) == pytest.approx((0.2, p_noisy))
    assert conclusions(runs(CASE), "base") == {
        "good": "better",
        "base": "baseline",
        "noisy": "undecided",
        "shaky": "failed",
    }

    level, error = 1 - 0.05 / 2, 0.01 / math.sqrt(3)
    critical = level * math.sqrt(2 / (1 - level**2))
    assert (good.low, good.high) == pytest.approx((-0.1 - critical * error, -0.1 + critical * error))
    # Power = 1 - level * exp(-shift^2 / (critical^2 + 2)).
    assert good.detectable == pytest.approx(error * math.sqrt((critical**2 + 2) * math.log(level / 0.2)))

    assert (shaky.learned, shaky.runs) == (2, 3)
    assert shaky[["loss", "spread", "difference", "low"]].isna().all()
    assert shaky.why_untested == "not every run learned"


@pytest.mark.parametrize("differences, needed", [([0.0, 0.1, 0.2], 10), ([-0.1, 0.0, 0.1], 265)])
def test_the_seeds_that_would_settle_an_undecided_case(differences, needed):
    """By the tables of power, 80% takes 10 pairs to show one spread, and 265 for equality within a fifth of it."""
    summary = summarize(runs({("a", 1): [2.0] * 3, ("b", 1): 2 + np.array(differences)}), "a")
    (row,) = summary[summary.variant == "b"].itertuples()
    assert (row.conclusion, row.seeds_needed) == ("undecided", needed)


@pytest.mark.parametrize("difference", [0, 0.004, 0.01, 0.016, -0.03])
@pytest.mark.parametrize("comparisons", [1, 12])
def test_that_many_seeds_settle_four_cases_in_five(difference, comparisons):
    spread = 0.05
    seeds = paired_test(difference, spread, 3, comparisons, 0.02).seeds_needed
    samples = np.random.default_rng(0).normal(abs(difference), spread, (4000, seeds))
    low, high = stats.ttest_1samp(samples, 0, axis=1).confidence_interval(1 - 0.05 / comparisons)
    is_rightly_settled = ((low > 0) & (difference != 0)) | ((low >= -0.02) & (high <= 0.02))
    assert 0.78 < is_rightly_settled.mean() < 0.84


def test_a_conclusion_never_contradicts_its_interval():
    losses = {("a", 1): [2.0] * 3, ("far", 1): [2.5, 2.51, 2.49], ("near", 1): [1.9, 1.87, 1.93]}
    (row,) = summarize(runs(losses), "a").query("variant == 'near'").itertuples()
    assert (row.p < 0.05, row.high > 0, row.conclusion) == (True, True, "undecided")


def conclusions(table, baseline):
    return {row.variant: row.conclusion for row in summarize(table, baseline).itertuples()}


def test_identical_variants_are_equal():
    assert conclusions(runs({(name, 1): [2.0, 2.1] for name in "ab"}), "a") == {"a": "baseline", "b": "equal"}


def test_equal_variants_rarely_look_different():
    generator, false_alarms = np.random.default_rng(0), 0
    for _ in range(60):
        found = conclusions(runs({(name, 1): generator.normal(2, 0.05, 3) for name in "abcdefghi"}), "a")
        false_alarms += bool({"better", "worse"} & set(found.values()))
    assert false_alarms <= 7  # 3 are expected, and 19 without the correction.


def test_a_loss_above_the_initial_one_is_published_as_it_is():
    summary = summarize(runs({("a", 1): [2.0, 2.0], ("b", 1): [9.0, 7.0]}), "a").set_index("variant")
    assert (summary.loss["b"], summary.difference["b"]) == (8, 6)


def test_a_best_rate_at_the_edge_is_named():
    table = runs({key: own for key, own in CASE.items() if key[0] in ("base", "good")})
    study, rows = Study(table_of(table.to_dict("records")), ["base"]), list(summarize(table, "base").itertuples())
    (caution,) = for_setting(study, list(study.runs.itertuples()), rows, {}, 0.02)
    assert str(caution).endswith("were tried for good (1). Give the sweep more rates: optim.lr=0.333,1,3")

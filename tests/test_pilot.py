"""The search for a rate, and the verdicts that follow it, on simulated losses.

`python tests/test_pilot.py` prints the figures that docs/compare.md gives.
"""

import math

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.report import pilot, statistics
from hypothesis import example, given
from hypothesis import strategies as st

# Post-LN with four blocks: the mean loss and its spread over seeds, by rate. It collapses above the last.
POST = {0.003: (1.845, 0.022), 0.005: (1.806, 0.020), 0.01: (2.075, 0.18)}


def post_curve(rate):
    """Straight between the measured rates on a log axis, and at the first slope below them."""
    if rate > 0.015:
        return 3.34, 0.01
    rates, (means, spreads) = np.log(list(POST)), np.transpose(list(POST.values()))
    below = max(rates[0] - math.log(rate), 0) * (means[0] - means[1]) / (rates[1] - rates[0])
    return np.interp(math.log(rate), rates, means) + below, np.interp(math.log(rate), rates, spreads)


def tune(loss_at, start=(0.01,), most_seeds=2):
    trials = {}
    while rates := pilot.next_rates(trials, list(start), most_seeds):
        for rate in rates:
            loss = loss_at(rate)
            trials.setdefault(rate, []).append(pilot.Trial(loss, loss < 3.1))
        assert sum(map(len, trials.values())) < 100
    return trials


@example(-2.0, [1e-4, 1e-1], 0.0, 0)
@given(
    st.floats(-5.5, 0),
    st.sampled_from([[0.01], [1e-5], [0.7], [1e-3, 3e-3, 1e-2], [1e-4, 1e-1]]),
    st.floats(0, 0.03),
    st.integers(0, 999),
)
def test_the_best_rate_ends_inside_with_neighbours_within_a_factor_of_two(exponent, start, noise, seed):
    generator = np.random.default_rng(seed)

    def loss_at(rate):  # A valley between two plateaus on which nothing learns.
        distance = math.log10(rate) - exponent
        return min(2 + (4 if distance > 0 else 1) * distance**2, 3.3) + generator.normal(0, noise)

    trials = tune(loss_at, start)
    rates, best = sorted(trials), pilot.best_rate(trials)
    place = rates.index(best)
    assert best == min(rates, key=lambda rate: np.mean([trial.loss for trial in trials[rate]]))
    assert abs(math.log10(best) - exponent) < 0.55
    if best > pilot.LOWEST_RATE:
        assert 0 < place < len(rates) - 1
        assert best / 2 <= rates[place - 1] < rates[place + 1] <= 2 * best


@pytest.mark.parametrize("loss", [3.3, math.inf])
def test_the_search_ends_when_nothing_learns(loss):
    rates = sorted(tune(lambda rate: loss))
    assert rates[0] <= pilot.LOWEST_RATE < pilot.HIGHEST_RATE <= rates[-1]


@pytest.mark.parametrize(
    "losses, seeds, cliff",
    [([2.1, 2.0, 2.1], [1, 1, 1], False), ([2.03, 2.0, 2.1], [2, 2, 1], False), ([2.1, 2.0, 2.4], [1, 2, 1], True)],
)
def test_seeds_go_where_the_choice_is_close_or_beside_a_cliff(losses, seeds, cliff):
    trials = tune(dict(zip([0.005, 0.01, 0.02], losses, strict=True)).get)
    assert [len(trials[rate]) for rate in sorted(trials)] == seeds
    assert pilot.beside_a_cliff(trials, 0.01) == cliff


def simulate(generator, offsets):
    """One sweep of variants whose curves lie `offsets` above post-LN's. Gives each conclusion and true difference."""
    rows, truth = [], {}
    for variant, offset in enumerate(offsets):

        def draw(rate, offset=offset):
            return generator.normal(*post_curve(rate)) + offset

        trials = tune(draw)
        chosen = pilot.best_rate(trials)
        truth[variant] = post_curve(chosen)[0] + offset
        runs = [("pilot", rate, 100, trial.loss) for rate, own in trials.items() for trial in own]
        runs += [("test", chosen, seed, draw(chosen)) for seed in range(5)]
        rows += [(variant, chosen, *run) for run in runs]
    table = pd.DataFrame(rows, columns=["variant", "chosen_lr", "role", "lr", "seed", "val_loss"])
    summary = statistics.summarize(table.assign(setting="", initial_loss=5.0, status="learned"), 0)
    others = summary[summary.variant != 0].itertuples()
    return [(statistics.conclusion(row, 0.02), truth[row.variant] - truth[0]) for row in others]


def is_false(conclusion, difference):
    return {"better": difference >= 0, "worse": difference <= 0, "equal": abs(difference) > 0.02}.get(conclusion, False)


def false_share(sweeps, offsets):
    generator = np.random.default_rng(0)
    outcomes = [simulate(generator, offsets) for _ in range(sweeps)]
    return np.mean([any(is_false(*outcome) for outcome in own) for own in outcomes]), outcomes


def test_about_five_percent_of_sweeps_give_a_false_verdict():
    share, _ = false_share(400, [0, 0, 0, 0])
    assert 0.01 < share <= 0.065  # One standard error is 0.011.


def test_true_differences_are_found():
    share, outcomes = false_share(60, [0, 0.08, -0.08, 0.021])
    large = [conclusion for own in outcomes for conclusion, difference in own if abs(difference) > 0.07]
    assert share <= 0.05
    assert np.isin(large, ["better", "worse"]).mean() > 0.85


def separated_share(start, most_seeds, sweeps):
    """How often two variants with one curve test as different, because their pilots chose different rates."""
    generator, separated = np.random.default_rng(0), 0

    def draw(rate):
        return generator.normal(*post_curve(rate))

    for _ in range(sweeps):
        first, second = (pilot.best_rate(tune(draw, [start], most_seeds)) for _ in range(2))
        separated += statistics.paired_test(np.array([draw(first) - draw(second) for _ in range(5)]), 1)["p"] < 0.05
    return separated / sweeps


def test_a_second_pilot_seed_separates_equal_variants_less_often():
    assert separated_share(0.0084, 2, 1000) < separated_share(0.0084, 1, 1000)


if __name__ == "__main__":
    print(f"A false verdict among four equal variants: {false_share(400, [0] * 4)[0]:.1%}")
    for most_seeds in 1, 2, 3:
        starts = 0.01, 0.0084, 0.0071, 0.0059  # Where the rates fall on the curve matters.
        shares = ", ".join(f"{separated_share(start, most_seeds, 2000):.1%} from {start}" for start in starts)
        print(f"Two equal variants separated with pilot_seeds={most_seeds}: {shares}")

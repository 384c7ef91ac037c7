"""The search for a rate, on simulated losses."""

import math

import numpy as np
import pytest
from blocks.experiments.analysis import pilot
from hypothesis import example, given
from hypothesis import strategies as st
from surveys import verdicts


def tune(loss_at, start=(0.01,)):
    tried = []

    def counted(rate):
        tried.append(rate)
        assert len(tried) < 100
        return loss_at(rate)

    return verdicts.tune(counted, start)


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
    assert (rates[0], rates[-1]) == (pilot.LOWEST_RATE, pilot.HIGHEST_RATE)


@pytest.mark.parametrize("start", [1e-6, 1.5e-6, 0.006, 7.0, 10.0])
@pytest.mark.parametrize("slope", [-0.01, 0.01])
def test_the_search_stays_in_its_range(start, slope):
    trials = tune(lambda rate: 2 + slope * math.log(rate), [start])
    assert pilot.LOWEST_RATE <= min(trials) <= max(trials) <= pilot.HIGHEST_RATE
    assert pilot.best_rate(trials) == (pilot.LOWEST_RATE if slope > 0 else pilot.HIGHEST_RATE)


@pytest.mark.parametrize(
    "losses, seeds, cliff",
    [([2.1, 2.0, 2.1], [1, 1, 1], False), ([2.03, 2.0, 2.1], [2, 2, 1], False), ([2.1, 2.0, 2.4], [1, 2, 1], True)],
)
def test_seeds_go_where_the_choice_is_close_or_beside_a_cliff(losses, seeds, cliff):
    trials = tune(dict(zip([0.005, 0.01, 0.02], losses, strict=True)).get)
    assert [len(trials[rate]) for rate in sorted(trials)] == seeds
    assert pilot.beside_a_cliff(trials, 0.01) == cliff


@pytest.mark.parametrize("gap, seeds", [(0.03, [2, 2]), (0.1, [1, 1])])
def test_close_choices_get_more_seeds(gap, seeds):
    by_choice = {"a": {}, "b": {}}
    while runs := pilot.next_runs(by_choice, [0.01], 2):
        for name, rate in runs:
            loss = 2 + gap * (name == "a") + 0.1 * abs(math.log2(rate / {"a": 0.01, "b": 0.02}[name]))
            by_choice[name].setdefault(rate, []).append(pilot.Trial(loss, True))
    assert pilot.best_choice(by_choice) == "b"
    assert [len(by_choice["a"][0.01]), len(by_choice["b"][0.02])] == seeds

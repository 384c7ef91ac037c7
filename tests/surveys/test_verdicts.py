"""How often the lab's verdicts are false. With `pytest -s`, each test prints its figure."""

import numpy as np
import pytest
from surveys import verdicts

SWEEPS = {"one baseline": ([0.0] * 4,), "two baselines": ([0.0] * 4, 1, 1, 2)} | verdicts.ROLES


@pytest.mark.rare
@pytest.mark.parametrize("kind", SWEEPS)
def test_about_five_percent_of_sweeps_of_equal_variants_give_a_false_verdict(kind):
    share = verdicts.false_share(verdicts.simulate(verdicts.SWEEPS, *SWEEPS[kind]))
    print(f"{kind}: {share:.1%} of {verdicts.SWEEPS} sweeps gave a false verdict.")
    assert 0.01 < share <= 0.065  # One standard error is 0.011.


def test_two_baselines_are_compared_once():
    assert [len(outcomes) for outcomes in verdicts.simulate(1, *SWEEPS["two baselines"])] == [5]


@pytest.mark.slow
def test_true_differences_are_found():
    sweeps = verdicts.simulate(60, [0, 0.08, -0.08, 0.021])
    large = [conclusion for outcomes in sweeps for conclusion, difference in outcomes if abs(difference) > 0.07]
    assert verdicts.false_share(sweeps) <= 0.05
    assert np.isin(large, ["better", "worse"]).mean() > 0.85


@pytest.mark.parametrize(
    "starts, pairs", [([0.0084], 1000), pytest.param(verdicts.STARTS, 2000, marks=pytest.mark.rare)]
)
def test_more_pilot_seeds_separate_equal_variants_less_often(starts, pairs):
    shares = {seeds: [verdicts.separated_share(start, seeds, pairs) for start in starts] for seeds in (1, 2, 3)}
    for seeds, own in shares.items():
        print(f"compare.pilot_seeds={seeds}: {min(own):.0%} to {max(own):.0%} of equal pairs test as different.")
    assert max(shares[2] + shares[3]) < min(shares[1])

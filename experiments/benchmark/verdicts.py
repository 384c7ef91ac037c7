"""How often a comparison's verdict is false, on simulated losses that go through the real pilot and statistics."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..analysis import pilot, statistics
from ..display import print_table, progress
from ..settings import Benchmark

# Like post-LN with four blocks: the mean loss and its spread over seeds, by rate. It collapses above the last.
CURVE = {0.003: (1.845, 0.022), 0.005: (1.806, 0.020), 0.01: (2.075, 0.18)}
STARTS = 0.01, 0.0084, 0.0071, 0.0059  # Where the pilot's rates fall on the curve matters.
SWEEPS, PAIRS = 400, 2000
SEEDS, MARGIN, LEARNED_BELOW = 5, 0.02, 3.1
Outcome = tuple[str, float]
"""The report's conclusion on a variant, and its true difference from the baseline."""


def run(grid: Benchmark) -> dict[str, Any]:
    share = false_share(simulate(SWEEPS, [0.0] * 4))
    separated = {
        seeds: [separated_share(start, seeds, PAIRS) for start in STARTS] for seeds in progress("Pilots", (1, 2, 3))
    }
    rows = [[seeds, *(f"{own:.1%}" for own in shares)] for seeds, shares in separated.items()]
    title = f"How often two equal variants test as different, in {PAIRS:,} sweeps from each starting rate"
    print_table(title, ["compare.pilot_seeds", *map(str, STARTS)], rows)
    print(f"Of {SWEEPS} sweeps of four equal variants, {share:.1%} gave a false verdict about the chosen rates.")
    return {"false_share": share, "starts": list(STARTS), "separated_shares": separated}


def loss_and_spread(rate: float) -> tuple[float, float]:
    """Straight between the curve's rates on a log axis, and at the first slope below them."""
    if rate > 0.015:
        return 3.34, 0.01
    rates, (means, spreads) = np.log(list(CURVE)), np.transpose(list(CURVE.values()))
    below = max(rates[0] - math.log(rate), 0) * (means[0] - means[1]) / (rates[1] - rates[0])
    return np.interp(math.log(rate), rates, means) + below, np.interp(math.log(rate), rates, spreads)


def tune(loss_at: Callable[[float], float], start: Sequence[float] = (0.01,), most_seeds: int = 2) -> pilot.Trials:
    """Run a pilot to its end, with `loss_at(rate)` in the place of training."""
    trials: pilot.Trials = {}
    while rates := pilot.next_rates(trials, list(start), most_seeds):
        for rate in rates:
            loss = loss_at(rate)
            trials.setdefault(rate, []).append(pilot.Trial(loss, loss < LEARNED_BELOW))
    return trials


def simulate(sweeps: int, offsets: list[float]) -> list[list[Outcome]]:
    """Each sweep's outcomes, for variants whose losses lie `offsets` above the curve. The first is the baseline."""
    generator = np.random.default_rng(0)
    return [_sweep(generator, offsets) for _ in range(sweeps)]


def _sweep(generator: np.random.Generator, offsets: list[float]) -> list[Outcome]:
    rows, truth = [], {}
    for variant, offset in enumerate(offsets):

        def draw(rate: float, offset: float = offset) -> float:
            return generator.normal(*loss_and_spread(rate)) + offset

        trials = tune(draw)
        chosen = pilot.best_rate(trials)
        truth[variant] = loss_and_spread(chosen)[0] + offset
        runs = [("pilot", rate, 100, trial.loss) for rate, own in trials.items() for trial in own]
        runs += [("test", chosen, seed, draw(chosen)) for seed in range(SEEDS)]
        rows += [(variant, chosen, *run) for run in runs]
    table = pd.DataFrame(rows, columns=["variant", "chosen_lr", "role", "lr", "seed", "val_loss"])
    baseline: Any = 0
    summary = statistics.summarize(table.assign(setting="", initial_loss=5.0, status="learned"), baseline)
    others = summary[summary.variant != baseline].itertuples()
    return [(statistics.conclusion(row, MARGIN), truth[row.variant] - truth[baseline]) for row in others]


def false_share(sweeps: list[list[Outcome]]) -> float:
    """The share of sweeps with any false conclusion."""

    def is_false(conclusion: str, difference: float) -> bool:
        false = {"better": difference >= 0, "worse": difference <= 0, "equal": abs(difference) > MARGIN}
        return false.get(conclusion, False)

    return float(np.mean([any(is_false(*outcome) for outcome in outcomes) for outcomes in sweeps]))


def separated_share(start: float, most_seeds: int, sweeps: int) -> float:
    """How often two variants with one curve test as different, because their pilots chose different rates."""
    generator, separated = np.random.default_rng(0), 0

    def draw(rate: float) -> float:
        return generator.normal(*loss_and_spread(rate))

    for _ in range(sweeps):
        first, second = (pilot.best_rate(tune(draw, [start], most_seeds)) for _ in range(2))
        differences = np.array([draw(first) - draw(second) for _ in range(SEEDS)])
        separated += bool(statistics.paired_test(differences, 1)["p"] < 0.05)
    return separated / sweeps

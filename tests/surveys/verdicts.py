"""How often a comparison's verdict is false, on simulated losses that go through the real pilot and statistics."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from blocks.experiments.analysis import pilot, statistics, summary
from blocks.experiments.analysis.study import Study, table_of

# Like post-LN with four blocks: the mean loss and its spread over seeds, by rate. It collapses above the last.
CURVE = {0.003: (1.845, 0.022), 0.005: (1.806, 0.020), 0.01: (2.075, 0.18)}
STARTS = 0.01, 0.0084, 0.0071, 0.0059  # Where the pilot's rates fall on the curve matters.
SWEEPS = 400
SEEDS, MARGIN, LEARNED_BELOW = 5, 0.02, 3.1
# Four equal variants with a key of two values, as the offsets, settings and choices of `simulate`.
ROLES = {"setting": ([0.0] * 4, 2, 1), "compared": ([0.0] * 8, 1, 1), "tuned": ([0.0] * 4, 1, 2)}
Outcome = tuple[str, float]
"""The report's conclusion on a variant, and its true difference from the baseline."""


def loss_and_spread(rate: float) -> tuple[float, float]:
    """Straight between the curve's rates on a log axis, and at the first slope below them."""
    if rate > 0.015:
        return 3.34, 0.01
    rates, (means, spreads) = np.log(list(CURVE)), np.transpose(list(CURVE.values()))
    below = max(rates[0] - math.log(rate), 0) * (means[0] - means[1]) / (rates[1] - rates[0])
    return np.interp(math.log(rate), rates, means) + below, np.interp(math.log(rate), rates, spreads)


def tune(loss_at: Callable[[float], float], start: Sequence[float] = (0.01,), most_seeds: int = 2) -> pilot.Trials:
    """Run a pilot to its end, with `loss_at(rate)` in the place of training."""
    return tune_choices(loss_at, 1, start, most_seeds)["0"]


def tune_choices(
    loss_at: Callable[[float], float], choices: int, start: Sequence[float] = (0.01,), most_seeds: int = 2
) -> dict[str, pilot.Trials]:
    by_choice: dict[str, pilot.Trials] = {str(choice): {} for choice in range(choices)}
    while runs := pilot.next_runs(by_choice, list(start), most_seeds):
        for choice, rate in runs:
            loss = loss_at(rate)
            by_choice[choice].setdefault(rate, []).append(pilot.Trial(loss, loss < LEARNED_BELOW))
    return by_choice


def simulate(
    sweeps: int, offsets: list[float], settings: int = 1, choices: int = 1, baselines: int = 1
) -> list[list[Outcome]]:
    """Each sweep's outcomes, for variants whose losses lie `offsets` above the curve. The first are the `baselines`.

    Each variant runs in that many `settings`, and its pilot has that many equally good `choices` of a tuned key.
    """
    generator = np.random.default_rng(0)
    return [_sweep(generator, offsets, settings, choices, baselines) for _ in range(sweeps)]


def _sweep(
    generator: np.random.Generator, offsets: list[float], settings: int, choices: int, baselines: int
) -> list[Outcome]:
    runs, truth = [], {}
    for setting, (variant, offset) in itertools.product(map(str, range(settings)), enumerate(offsets)):

        def draw(rate: float, offset: float = offset) -> float:
            return generator.normal(*loss_and_spread(rate)) + offset

        by_choice = tune_choices(draw, choices)
        best = pilot.best_choice(by_choice)
        chosen = pilot.best_rate(by_choice[best])
        truth[setting, str(variant)] = loss_and_spread(chosen)[0] + offset
        run = {
            "setting": setting,
            "variant": str(variant),
            "chosen_lr": chosen,
            "initial_loss": 5.0,
            "status": "learned",
        }
        for name, trials in by_choice.items():
            tried = run | {"stage": "pilot", "is_passed_over": name != best}
            for rate, own in trials.items():
                runs += [
                    tried | {"lr": rate, "seed": pilot.SEEDS[n], "val_loss": trial.loss} for n, trial in enumerate(own)
                ]
        runs += [run | {"lr": chosen, "seed": seed, "val_loss": draw(chosen)} for seed in range(SEEDS)]
    table = summary.summarize(Study(table_of(runs), list(map(str, range(baselines)))), {}, MARGIN)
    rows = [row for row in table.itertuples() if row.variant != row.baseline]
    return [(row.conclusion, truth[row.setting, row.variant] - truth[row.setting, row.baseline]) for row in rows]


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
        separated += bool(
            statistics.paired_test(differences.mean(), differences.std(ddof=1), SEEDS, 1, MARGIN).p < 0.05
        )
    return separated / sweeps

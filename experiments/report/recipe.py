"""How one setting's numbers were made, in sentences that can stand as a caption."""

import math
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from ..analysis import roles
from ..analysis.roles import Values
from ..analysis.study import Row
from ..analysis.variants import Variant
from ..display import listed
from .answer import equal_time

NAMES = {
    "relu": "ReLU",
    "gelu": "GELU",
    "swiglu": "SwiGLU",
    "xavier": "Xavier",
    "gpt2": "GPT-2",
    "python:library": "the source of Python's library",
}


def recipe(rows: list[Row], comparisons: int, margin: float) -> str:
    """`comparisons` counts those of the whole report. Of a user's table we know only the test."""
    runs = [row for row in rows if row.settings]
    training = [*_models(runs), _data(runs), *equal_time(runs), *_optimizers(runs)] if runs else []
    return " ".join([*training, *_test(rows, comparisons, margin), *_options(runs)]) if rows else ""


def _plain(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:g}" if isinstance(value, float) else NAMES.get(value, str(value))


def _either(runs: list[Row], key: str) -> str:
    """The variants may differ in a key that is compared or tuned."""
    return " or ".join(map(_plain, sorted({run.settings[key] for run in runs})))


def _grouped(runs: list[Row], describe: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for run in runs:
        groups.setdefault(describe(run), []).append(run)
    return groups


def _of(own: list[Row], runs: list[Row]) -> str:
    return "" if len(own) == len(runs) else f" of {listed([run.variant for run in own])}"


def _models(runs: list[Row]) -> Iterator[str]:
    for kind, own in _grouped(runs, lambda run: _architecture(run.settings)).items():
        sized = any(run.settings["model.parameters"] for run in own)
        width = "widths chosen for its number of parameters" if sized else f"width {_either(own, 'model.dim')}"
        parts = [f"depth {_either(own, 'model.depth')}", width]
        if "architecture.name" not in own[0].settings:
            parts += _our_parts(own, sized)
        yield f"Each model{_of(own, runs)} is {kind} with {listed(parts)}."


def _architecture(settings: Values) -> str:
    if "architecture.name" not in settings:
        return "a causal Transformer"
    own = {key.partition(".")[2]: value for key, value in settings.items() if key.startswith("architecture.")}
    options = [f"{key}={value}" for key, value in own.items() if key not in ("name", "code") and key[0] != "_"]
    return f"the causal architecture {own['name']}" + (f" ({', '.join(options)})" if options else "")


def _our_parts(runs: list[Row], sized: bool) -> Iterator[str]:
    heads = _either(runs, "model.heads")
    yield f"{heads} head{'' if heads == '1' else 's'}"
    widths = sorted({run.settings["model.ff_dim"] or 4 * run.settings["model.dim"] for run in runs})
    width = "" if sized else f" of width {' or '.join(map(_plain, widths))}"
    yield f"a {_either(runs, 'model.activation')} feed-forward{width}"
    yield f"{_either(runs, 'model.positions')} positions"
    for key, part in ("bias", "biases"), ("tie_head", "tied embeddings"), ("qk_norm", "QK-norm"):
        if all(run.settings[f"model.{key}"] for run in runs):
            yield part
    if any(run.settings["model.dropout"] for run in runs):
        yield f"dropout {_either(runs, 'model.dropout')}"
    yield f"{_either(runs, 'model.init')} initialisation"


def _data(runs: list[Row]) -> str:
    settings = runs[0].settings  # Runs on other data are in other settings.
    path, held_out, scored = (settings[f"data.{key}"] for key in ("path", "val_path", "val_tokens"))
    text = NAMES.get(path, PurePath(path).name) if path else "Python's language reference"
    unit = "tokens" if text.lower().endswith((".bin", ".npy")) else "characters"
    steps = (
        "as many steps as its time allows"
        if settings["trainer.time_budget"]
        else f"{_either(runs, 'trainer.max_steps')} steps"
    )
    amount = f"up to {scored:,}" if scored else "all"
    return (
        f"It trains on {text} for {steps}, each on "
        f"{_either(runs, 'data.batch_size')} sequences of {settings['data.context']:,} {unit}, and the loss is the "
        f"cross-entropy in nats on {amount} held-out {unit}{f' of {PurePath(held_out).name}' if held_out else ''}."
    )


def _optimizers(runs: list[Row]) -> Iterator[str]:
    for text, own in _grouped(runs, lambda run: _optimizer(run.settings)).items():
        shares = sorted({run.muon_share for run in own if not math.isnan(run.muon_share)})
        share = " to ".join(dict.fromkeys(f"{end:.0%}" for end in shares[:1] + shares[-1:]))
        taken = f"{share} of the matrices' weights" if share else "the sublayers' matrices"
        yield f"The optimizer{_of(own, runs)} is {text.replace('Muon', f'Muon for {taken}, and otherwise AdamW')}."
    for text, own in _grouped(runs, lambda run: _schedule(run.settings)).items():
        yield f"The learning rate{_of(own, runs)} {text}."


def _optimizer(settings: Values) -> str:
    decay, clip = settings["optim.weight_decay"], settings["optim.clip"]
    parts = [
        f"betas ({settings['optim.betas'].strip('[]')})",
        f"weight decay {decay:g}" if decay else "no weight decay",
    ]
    if clip:
        parts.append(f"gradients clipped at {clip:g}")
    if settings["trainer.precision"] == "bf16-mixed":
        parts.append("mixed precision in bfloat16")
    return f"{'Muon' if settings['optim.name'] == 'muon' else 'AdamW'} with {listed(parts)}"


def _schedule(settings: Values) -> str:
    warmup, hold, final = (settings[f"optim.{key}"] for key in ("warmup_steps", "hold_fraction", "final_lr_fraction"))
    parts = [f"warms up over {warmup:,} steps"] if warmup else []
    if final == 1:
        parts.append("stays constant")
    else:
        parts += [f"holds until {hold:.0%} of the steps have passed"] if hold else []
        curve = "linearly" if settings["optim.schedule"] == "linear" else "on a cosine"
        parts.append(f"goes {curve} to {f'{final:g} of its value' if final else 0}")
    scale = settings["optim.design_lr_scale"]
    return listed(parts) + ("" if scale == 1 else f", and is {scale:g} times as large for a design's own parameters")


def _test(rows: list[Row], comparisons: int, margin: float) -> Iterator[str]:
    if all(row.is_tuned for row in rows):
        yield "Each variant's rate was tuned on seeds other than the tested ones."
    elif any(row.rates > 1 for row in rows):
        yield "Each variant has its best rate, chosen on the seeds that score it."
    counts = sorted(row.runs - row.errors for row in rows)
    seeds = " to ".join(dict.fromkeys(map(str, (counts[0], counts[-1]))))
    if counts[-1] < 2:
        yield "Each loss is from one seed, so no difference is tested."
        return
    yield f"Losses are means and standard deviations over {seeds} seeds."
    if comparisons:
        corrected = f", corrected for {comparisons:,} comparisons at once (Bonferroni)" if comparisons > 1 else ""
        yield (
            f"Differences are paired by seed, with 95% intervals from Student's t-test{corrected}; equal means that "
            f"the interval lies within {margin:g} of 0."
        )


def _options(runs: list[Row]) -> Iterator[str]:
    groups = _grouped(runs, _own_options)
    if parts := [f"{text} for {listed([run.variant for run in own])}" for text, own in groups.items() if text]:
        yield f"The options are {'; '.join(parts)}."


def _own_options(run: Row) -> str:
    options = {key: value for key, value in Variant.of(run.settings).options.items() if value is not None}
    if "model.derived_dim" in run.settings:
        options |= {key: run.settings[f"model.derived_{key}"] for key in ("dim", "ff_dim")}
    parts = [*roles.spelt_out(options).split(", "), *run.choice.split(", ")]
    return ", ".join(dict.fromkeys(filter(None, parts)))

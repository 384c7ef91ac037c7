"""Finds and scales the weights of a user's sublayers that an `init_scale` multiplies, as `deepnorm`'s does."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from .initialising import INITIALISED
from .interop import scale_rows
from .private import whole_of

ScaledWeights = Mapping[str, Sequence[str | tuple[str, slice]]]
"""For each sublayer's name, patterns for the names of its parameters. A slice narrows one to some of the rows."""


def scale_once(weight: Any, factors: list[float]) -> None:
    """Multiply each row by its factor, unless the weight still holds the values that an earlier call left."""
    if weight.is_meta:
        return
    whole = whole_of(weight)
    if hasattr(whole, "placements") and whole.placements != weight.placements:
        raise ValueError(
            "A slice of a sharded weight is a copy, so scaling it would change nothing. "
            "Scale it before you shard, or name its rows in blocks.Stack's scaled_weights."
        )
    results = getattr(whole, "_scaled_to", ())  # One for each slice.
    if _digest(weight) not in results:
        scale_rows(weight, factors)
        whole._scaled_to = (*results, _digest(weight))
    setattr(whole, INITIALISED, True)


def _digest(weight: Any) -> int:
    """Of each row's first number, rounded so that a cast keeps it. PyTorch's count of changes would miss `.data`."""
    rows = weight.to_local() if hasattr(weight, "to_local") else weight
    return hash(tuple((rows[:, 0] if rows.dim() > 1 else rows).detach().bfloat16().flatten().tolist()))


def row_factors(
    sublayers: list[tuple[str, nn.Module, float]], scaled_weights: ScaledWeights
) -> dict[Tensor, list[float]]:
    """The factor for each row of each named weight. `sublayers` holds each one's name, module and `init_scale`.

    A weight that is shared, or named twice, is scaled once. The names are checked even where the scale is 1, so that
    a model that builds under one ordering builds under all.
    """
    if not isinstance(scaled_weights, Mapping):
        raise TypeError(f"scaled_weights must map each sublayer's name to a list, got {type(scaled_weights).__name__}.")
    patterns = {name: list(_patterns(name, listed)) for name, listed in scaled_weights.items()}
    _check_names(sublayers, patterns)
    factors: dict[Tensor, list[float]] = {}
    for name, module, scale in sublayers:
        if scale == 1:
            continue
        matches = [(weight, *entry) for entry in patterns.get(name, []) for weight in _matching(module, entry[0])]
        keys = [key for key, _ in module.named_parameters()]
        if keys and not matches and patterns.get(name) != []:
            raise ValueError(
                f"This ordering scales the initial value, output and feed-forward weights by {scale:.3g}, and none is "
                f"named for the sublayer {name!r}, which has {', '.join(keys)}. Pass scaled_weights="
                f"{{{name!r}: [...], ...}}, or init_scale=1 to keep the weights as they are."
            )
        for weight, pattern, rows in matches:
            own = factors.setdefault(weight, [1.0] * (len(weight) if weight.dim() else 1))
            if not own[rows]:
                raise ValueError(f"scaled_weights names no row of {pattern!r}: it has {len(own)} rows, got {rows}.")
            own[rows] = [float(scale)] * len(own[rows])
    return factors


def _matching(module: nn.Module, pattern: str) -> list[Tensor]:
    """A pattern takes only matrices, so that `*.weight` leaves out the gain of a norm."""
    named = module.named_parameters(remove_duplicate=False)
    return [weight for key, weight in named if key == pattern or (weight.dim() > 1 and fnmatchcase(key, pattern))]


def _check_names(sublayers: list[tuple[str, nn.Module, float]], patterns: dict[str, list[tuple[str, slice]]]) -> None:
    for name, own in patterns.items():
        modules = [module for other, module, _ in sublayers if other == name]
        if not modules:
            raise ValueError(f"scaled_weights has an entry for {name!r}, but no sublayer has that name.")
        for pattern, _ in own:
            if not any(_matching(module, pattern) for module in modules):
                raise ValueError(f"scaled_weights has {pattern!r} for {name!r}, but no sublayer has such a weight.")


def _patterns(name: str, listed: object) -> Iterator[tuple[str, slice]]:
    for entry in listed if isinstance(listed, Sequence) and not isinstance(listed, str) else [listed]:
        match entry:
            case str():
                yield entry, slice(None)
            case (str(pattern), slice() as rows):
                yield pattern, rows
            case _:
                raise TypeError(
                    f"scaled_weights[{name!r}] takes names such as 'value.weight', or pairs of a name and a slice of "
                    f"rows, got {type(entry).__name__}."
                )

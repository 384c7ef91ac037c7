"""A variant is what the report compares: an ordering with a norm, and the arguments and code behind their names."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..errors import UserError
from ..store.names import flattened

GROUPS = ("ordering.", "norm.")


@dataclass(frozen=True)
class Variant:
    ordering: str
    norm: str
    details: tuple[tuple[str, Any], ...] = ()
    """The other keys of both, such as `ordering.alpha` and `ordering.code`."""

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        own = flattened({"ordering": settings["ordering"], "norm": settings["norm"]})
        ordering, norm = own.pop("ordering.name"), own.pop("norm.name")
        return cls(ordering, norm, tuple(sorted(own.items())))

    @classmethod
    def named(cls, name: str) -> Self:
        """For a variant of a user's table, which is known by any name. It may have the form of ours."""
        ordering, _, norm = name.partition("/")
        return cls(ordering, norm) if norm else cls(name, "")

    @property
    def name(self) -> str:
        return f"{self.ordering}/{self.norm}" if self.norm else self.ordering


def labels(variants: Iterable[Variant]) -> dict[Variant, str]:
    """Each variant's name, with the details that tell it from its namesakes."""
    variants, found = list(dict.fromkeys(variants)), {}
    for variant in variants:
        namesakes = [dict(other.details) for other in variants if other.name == variant.name]
        keys = varying_keys(namesakes)
        details = ",".join(f"{key.partition('.')[2]}={dict(variant.details).get(key)}" for key in sorted(keys))
        found[variant] = f"{variant.name}[{details}]" if keys else variant.name
    return found


def short(key: str) -> str:
    """A key as a setting's label has it. An architecture's own keys may be named like ours."""
    return key if key.startswith("architecture.") else key.rpartition(".")[2]


def varying_keys(rows: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def with_planned(variants: list[Variant], planned: list[tuple[str, str]]) -> list[Variant]:
    """Adds the variants that a plan knows only by name."""
    known = {(variant.ordering, variant.norm) for variant in variants}
    return [*variants, *(Variant(*names) for names in planned if names not in known)]


def choose_baseline(wanted: str | None, newest_first: list[Variant]) -> Variant:
    """`wanted` is a variant's label, its name or just its ordering. Without it the baseline is pre-LN, or the first.

    Of two versions of a user's code, the newer wins.
    """
    labelled = labels(newest_first)
    versions = list(dict.fromkeys(map(_code, labelled)))
    variants = sorted(labelled, key=lambda variant: (variant.name, versions.index(_code(variant)), labelled[variant]))
    name = wanted or "pre"
    exact = [variant for variant in variants if name in (labelled[variant], variant.name)]
    by_ordering = [variant for variant in variants if variant.ordering == name]
    with_layer_norm = [variant for variant in by_ordering if variant.norm == "layer"]
    if not wanted:  # Beside `pre/layer`, a plain `pre` is an architecture's with a norm of its own.
        exact = []
    if matches := exact or with_layer_norm or [variant for variant in by_ordering if variant.norm] or by_ordering:
        return matches[0]
    if wanted:
        choices = ", ".join(sorted(labelled.values()))
        raise UserError(f"report.baseline={wanted} is not in this sweep. Choose from {choices}.")
    return variants[0]


def _code(variant: Variant) -> tuple[Any, ...]:
    return tuple(value for key, value in variant.details if key in ("ordering.code", "norm.code"))

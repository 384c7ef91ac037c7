"""A variant is what the report compares: an ordering with a norm, and the values of the keys in `report.across`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..errors import UserError
from .records import Values
from .roles import short, value_of, varying_keys

GROUPS = ("ordering.", "norm.")
Pairs = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Variant:
    ordering: str
    norm: str
    details: Pairs = ()
    """The other keys of both, such as `ordering.alpha` and `ordering.code`."""
    compared: Pairs = ()

    @classmethod
    def of(cls, run: Values, compared_keys: Sequence[str] = ()) -> Self:
        own = {key: value for key, value in run.items() if key.startswith(GROUPS)}
        ordering, norm = own.pop("ordering.name"), own.pop("norm.name")
        return cls(
            ordering, norm, tuple(sorted(own.items())), tuple((key, value_of(key, run)) for key in compared_keys)
        )

    @classmethod
    def named(cls, name: str) -> Self:
        """For a variant of a user's table, which is known by any name. It may have the form of ours."""
        ordering, _, norm = name.partition("/")
        return cls(ordering, norm) if norm else cls(name, "")

    @property
    def name(self) -> str:
        return f"{self.ordering}/{self.norm}" if self.norm else self.ordering

    def label(self, detail_keys: Iterable[str] = ()) -> str:
        parts = [f"{key.partition('.')[2]}={dict(self.details).get(key)}" for key in sorted(detail_keys)]
        for key, value in self.compared:
            if value is not None or not key.startswith("architecture."):  # Another architecture's argument.
                parts.append(f"{short(key)}={value}")
        return f"{self.name}[{','.join(parts)}]" if parts else self.name

    def answers_to(self, label: str) -> bool:
        """Whether that is its name, with any of its details and compared values in brackets."""
        name, parts = _split(label)
        return label == self.name or (name == self.name and set(parts) <= set(self.every_part()))

    def every_part(self) -> list[str]:
        return _split(self.label(dict(self.details)))[1]


def _split(label: str) -> tuple[str, list[str]]:
    name, bracket, rest = label.partition("[")
    return name, rest.removesuffix("]").split(",") if bracket else []


def labels(variants: Iterable[Variant]) -> dict[Variant, str]:
    """Each variant's name, with the details that tell it from its namesakes."""
    variants = list(dict.fromkeys(variants))
    return {
        variant: variant.label(varying_keys([dict(other.details) for other in variants if other.name == variant.name]))
        for variant in variants
    }


def with_planned(variants: list[Variant], planned: list[tuple[str, str]]) -> list[Variant]:
    """Adds the variants that a plan knows only by name."""
    known = {(variant.ordering, variant.norm) for variant in variants}
    return [*variants, *(Variant(*names) for names in planned if names not in known)]


def choose_baseline(wanted: str | None, newest_first: list[Variant], first_values: Values | None = None) -> Variant:
    """`wanted` is a variant's label, its name or just its ordering. Without it the baseline is pre-LN, or the first.

    A compared key takes its value in `first_values`, or else its lowest.
    Of two versions of a user's code, the newer wins.
    """
    labelled = labels(newest_first)
    versions = list(dict.fromkeys(map(_code, labelled)))

    def rank(variant: Variant) -> list[Any]:
        firsts = first_values or {}
        return [(value != firsts.get(key, ...), _sortable(value)) for key, value in variant.compared] or [
            (True, (2, ""))
        ]

    variants = sorted(labelled, key=lambda own: (rank(own), own.name, versions.index(_code(own)), labelled[own]))
    name = wanted or "pre"
    exact = [variant for variant in variants if name == labelled[variant]]
    exact += [variant for variant in variants if variant.answers_to(name)]
    by_ordering = [variant for variant in variants if variant.ordering == name]
    by_ordering = [variant for variant in by_ordering if rank(variant) == rank(by_ordering[0])]
    with_layer_norm = [variant for variant in by_ordering if variant.norm == "layer"]
    if not wanted:  # Beside `pre/layer`, a plain `pre` is an architecture's with a norm of its own.
        exact = []
    if matches := exact or with_layer_norm or [variant for variant in by_ordering if variant.norm] or by_ordering:
        return matches[0]
    if wanted:
        choices = ", ".join(sorted(labelled.values()))
        raise UserError(f"report.baseline={wanted} is not in this sweep. Choose from {choices}.")
    return variants[0]


def stored_baseline(stored: str | None, variants: list[Variant]) -> str | None:
    """A sweep's own `report.baseline`. If other keys are compared now, the values of the earlier ones go."""
    if stored is None:
        return None
    name, parts = _split(stored)
    known = {part for variant in variants if variant.name == name for part in variant.every_part()}
    kept = [part for part in parts if part in known]
    return f"{name}[{','.join(kept)}]" if kept else name


def _sortable(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _code(variant: Variant) -> tuple[Any, ...]:
    return tuple(value for key, value in variant.details if key in ("ordering.code", "norm.code"))

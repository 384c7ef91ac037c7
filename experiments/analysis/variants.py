"""A variant is what the report compares: an ordering with a norm, and the values of the keys in `report.across`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..display import some
from ..errors import UserError
from ..store.plan import Plan
from .records import Values
from .roles import short, value_of, varying_keys

GROUPS = ("ordering.", "norm.")
CODE = ("ordering.code", "norm.code")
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
        parts = _parts(label, self.name)
        return parts is not None and set(parts) <= set(self.every_part())

    def every_part(self) -> list[str]:
        return _parts(self.label(dict(self.details)), self.name) or []

    @property
    def options(self) -> Values:
        """Its details, without those that only find or identify a user's code."""
        return {key: value for key, value in self.details if key not in CODE and "._" not in key}


def _parts(label: str, name: str) -> list[str] | None:
    """What a label has in brackets after that name, which may hold brackets itself. None if it has another name."""
    if label.startswith(f"{name}["):
        return label.removeprefix(f"{name}[").removesuffix("]").split(",")
    return [] if label == name else None


def labels(variants: Iterable[Variant]) -> dict[Variant, str]:
    """Each variant's name, with the details that tell it from its namesakes."""
    namesakes: dict[str, list[Variant]] = {}
    for variant in dict.fromkeys(variants):
        namesakes.setdefault(variant.name, []).append(variant)
    telling = {name: varying_keys([dict(variant.details) for variant in own]) for name, own in namesakes.items()}
    return {variant: variant.label(telling[name]) for name, own in namesakes.items() for variant in own}


def with_planned(variants: list[Variant], planned: list[tuple[str, str]]) -> list[Variant]:
    """Adds the variants that a plan knows only by name."""
    known = {(variant.ordering, variant.norm) for variant in variants}
    return [*variants, *(Variant(*names) for names in planned if names not in known)]


def choose_baseline(wanted: str | None, newest_first: list[Variant], plan: Plan) -> Variant:
    """`wanted` is a variant's label, its name or just its ordering. Without it the baseline is pre-LN, if there is one.

    Of several that fit, it is the one that was listed first. Where the plan does not know that, a key takes its lowest
    value, and the norm is `layer`. Of two versions of a user's code, the newer wins.
    """
    labelled = labels(newest_first)
    versions = {code: place for place, code in enumerate(dict.fromkeys(map(_code, newest_first)))}
    places = {names: place for place, names in enumerate(plan.variants)}

    def by_values(pairs: Iterable[tuple[str, Any]]) -> list[Any]:
        return [(value != plan.first_values.get(key, ...), _sortable(value)) for key, value in pairs]

    def listing(variant: Variant) -> tuple[Any, ...]:
        compared = by_values(variant.compared) or [(True, (2, ""))]  # One that has not run yet has no values.
        return compared, places.get((variant.ordering, variant.norm), len(places))

    def rank(own: Variant) -> tuple[Any, ...]:
        return listing(own), own.name, versions[_code(own)], by_values(own.options.items()), labelled[own]

    variants = sorted(labelled, key=rank)
    if wanted:
        exact = [variant for variant in variants if wanted == labelled[variant]]
        if exact := exact or [variant for variant in variants if variant.answers_to(wanted)]:
            return exact[0]
    if by_ordering := [variant for variant in variants if variant.ordering == (wanted or "pre")]:
        # Beside `pre/layer`, a plain `pre` is an architecture's with a norm of its own.
        return min(by_ordering, key=lambda own: (listing(own)[0], not own.norm, listing(own), own.norm != "layer"))
    if wanted:
        choices = some(sorted(labelled.values()), shown=40)
        raise UserError(f"report.baseline={wanted} is not in this sweep. Choose from {choices}. Write a list as [a,b].")
    return variants[0]


def stored_baseline(stored: str, variants: list[Variant]) -> str:
    """One of a sweep's own baselines. If other keys are compared now, the values of the earlier ones go."""
    name = max((own.name for own in variants if _parts(stored, own.name) is not None), key=len, default=stored)
    known = {part for variant in variants if variant.name == name for part in variant.every_part()}
    kept = [part for part in _parts(stored, name) or [] if part in known]
    return f"{name}[{','.join(kept)}]" if kept else name


def _sortable(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _code(variant: Variant) -> tuple[Any, ...]:
    return tuple(value for key, value in variant.details if key in CODE)

"""A variant is what the report compares: an ordering with a norm, and the values of the keys in `report.across`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..store.names import VARIANT
from .roles import Values, short, value_of, varying_keys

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
        own = {key: value for key, value in run.items() if key.startswith(VARIANT)}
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
        parts = parts_of(label, self.name)
        return parts is not None and set(parts) <= set(self.every_part())

    def every_part(self) -> list[str]:
        return parts_of(self.label(dict(self.details)), self.name) or []

    @property
    def options(self) -> Values:
        """Its details, without those that only find or identify a user's code."""
        return {key: value for key, value in self.details if key not in CODE and "._" not in key}


def parts_of(label: str, name: str) -> list[str] | None:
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

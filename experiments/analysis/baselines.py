"""Chooses the baselines: for a sweep as it starts, for its report, and for a user's table."""

import re
from collections.abc import Iterable
from typing import Any

from ..display import some
from ..errors import UserError
from ..store.plan import Plan
from .variants import CODE, Variant, labels, parts_of


def choose(typed: list[str] | None, newest_first: list[Variant], plan: Plan) -> list[Variant]:
    """Those that were typed, or else the plan's own, or else the default."""
    variants = list(dict.fromkeys(newest_first))
    if not typed:  # An unfinished sweep may have no run of its baseline yet.
        known = {(variant.ordering, variant.norm) for variant in variants}
        variants += [Variant(*names) for names in plan.variants if names not in known]
    wanted = typed or [_as_now(stored, variants) for stored in plan.baselines] or [""]
    return list(dict.fromkeys(_first_that_fits(name, variants, plan) for name in wanted))


def in_setting(chosen: list[str], variants: list[str]) -> list[str]:
    """Their labels among one setting's. An architecture with a norm of its own has variants without a norm's name."""

    def without_norm(name: str) -> str:
        return re.sub(r"/[^\[]*", "", name, count=1)

    def label(baseline: str) -> str:
        names = [baseline, without_norm(baseline), baseline.partition("/")[0]]
        names += sorted(name for name in variants if without_norm(name) == baseline)
        return next((name for name in names if name in variants), baseline)

    return list(dict.fromkeys(map(label, chosen)))


def _first_that_fits(wanted: str, newest_first: list[Variant], plan: Plan) -> Variant:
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
    exact = [variant for variant in variants if wanted == labelled[variant]]
    if fitting := exact or [variant for variant in variants if variant.answers_to(wanted)]:
        return fitting[0]
    if by_ordering := [variant for variant in variants if variant.ordering == (wanted or "pre")]:
        # Beside `pre/layer`, a plain `pre` is an architecture's with a norm of its own.
        return min(by_ordering, key=lambda own: (listing(own)[0], not own.norm, listing(own), own.norm != "layer"))
    if wanted:
        choices = some(sorted(labelled.values()), shown=40)
        raise UserError(f"report.baseline={wanted} is not in this sweep. Choose from {choices}. Write a list as [a,b].")
    return variants[0]


def _as_now(stored: str, variants: list[Variant]) -> str:
    """One of a sweep's own baselines. If other keys are compared now, the values of the earlier ones go."""
    name = max((own.name for own in variants if parts_of(stored, own.name) is not None), key=len, default=stored)
    known = {part for variant in variants if variant.name == name for part in variant.every_part()}
    kept = [part for part in parts_of(stored, name) or [] if part in known]
    return f"{name}[{','.join(kept)}]" if kept else name


def _sortable(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _code(variant: Variant) -> tuple[Any, ...]:
    return tuple(value for key, value in variant.details if key in CODE)

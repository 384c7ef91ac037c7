"""What one traced call found out about a model's residual stream. It is plain data, so that a folder can store it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..design import Site
from ..orderings import Ordering
from .norm_functions import Norm, norm_from_json
from .wiring import RULES

DROPS, SCALES = "drops", "scales"


class Refusal(ValueError):
    def __init__(self, block: str, reason: str) -> None:
        super().__init__(f"Cannot rewire {block}: {reason}.")
        self.block, self.reason = block, reason


@dataclass(frozen=True)
class Step:
    """One residual step. Its modules are given by their names within the block."""

    additions: int
    """How many branches are added before the stream is read again. A parallel block may have several."""
    norms_in: tuple[Norm, ...]
    """A parallel block may have one for each branch."""
    norm_branch: Norm | None
    norm_out: Norm | None
    source: str | None = None
    """The module whose output is the branch, before any dropout or scale. A new norm of the branch goes there."""
    tail: str = ""
    """`SCALES` if the model scales the branch before it adds it, or else `DROPS` if it drops some of it in training."""
    arithmetic: int = 0
    """In a block's first step, the number of operations that scale its input and add to it beforehand."""

    @property
    def norms(self) -> dict[str, tuple[Norm, ...]]:
        """By the place that they have in the model."""
        others = {"norm_branch": self.norm_branch, "norm_out": self.norm_out}
        places = {"norm_in": self.norms_in} | {place: (name,) for place, name in others.items() if name is not None}
        return {place: names for place, names in places.items() if names}

    def with_one_norm(self) -> Self:
        """The step in which a norm of the branch, beside another norm, counts as part of the sublayer."""
        return replace(self, norm_branch=None) if len(self.norms) > 1 else self

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        norms = {place: norm_from_json(values[place]) for place in ("norm_branch", "norm_out")}
        return replace(cls(**values), norms_in=tuple(map(norm_from_json, values["norms_in"])), **norms)


@dataclass(frozen=True)
class Plan:
    """One stack of blocks. The blocks and the final norm are given by their names within the model."""

    dim: int
    blocks: dict[str, tuple[Step, ...]]
    final_norm: Norm | None
    is_read: bool = False
    """Whether the model looks at the outputs of the blocks before the last."""
    turn: int = 0
    """The number of calls of blocks before its first."""

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.blocks.values() for step in steps]

    @property
    def needs_final_norm(self) -> bool:
        """Whether the model's own ordering is one that ends in a norm. The trace may not have found that norm."""
        return self.steps[-1].norm_out is None

    @property
    def first_block(self) -> str:
        return next(iter(self.blocks))

    def placed(self) -> list["Placed"]:
        return [Placed(name, layer, steps) for layer, (name, steps) in enumerate(self.blocks.items())]

    def own_ordering(self, at: Site) -> Ordering:
        """The ordering that the model has already."""
        places: dict[str, Any] = dict.fromkeys(self.steps[at.index].norms, True)
        return Ordering(**places, final_norm=self.needs_final_norm)


@dataclass(frozen=True)
class Origin:
    """The stack as it was rewired. Each block keeps this, so it can be built again wherever it is moved."""

    first_block: str
    dim: int
    sublayers: tuple[int, ...]
    ordering: str
    """As JSON."""
    may_add_final_norm: bool
    is_read: bool = False
    turn: int = 0
    norm: str | None = None
    """As JSON, or None if the model keeps its own norms."""

    @classmethod
    def of(cls, plan: Plan, ordering: str, norm: str | None = None) -> Self:
        counts, lacks_one = tuple(map(len, plan.blocks.values())), not plan.needs_final_norm and plan.final_norm is None
        return cls(plan.first_block, plan.dim, counts, ordering, lacks_one, plan.is_read, plan.turn, norm)


@dataclass(frozen=True)
class Placed:
    """One block of a stack, under its present name."""

    name: str
    layer: int
    """Its number when the stack was rewired."""
    steps: tuple[Step, ...]
    format: int = RULES
    bypassed: int | None = None
    """As in `Rewiring`."""

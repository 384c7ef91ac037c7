"""What one traced call found out about a model's residual stream. It is plain data, so that a folder can store it."""

from dataclasses import dataclass
from typing import Any, Self

from ...design import Site
from ...orderings import Ordering


@dataclass(frozen=True)
class Step:
    """One residual step. Its norms are given by their names within the block."""

    additions: int
    """How many branches are added before the stream is read again. A parallel block may have several."""
    norms_in: tuple[str, ...]
    """A parallel block may have one for each branch."""
    norm_branch: str | None
    norm_out: str | None

    @property
    def norms(self) -> dict[str, tuple[str, ...]]:
        """By the place that they have in the model."""
        others = {"norm_branch": self.norm_branch, "norm_out": self.norm_out}
        places = {"norm_in": self.norms_in} | {place: (name,) for place, name in others.items() if name is not None}
        return {place: names for place, names in places.items() if names}


@dataclass(frozen=True)
class Plan:
    """One stack of blocks. The blocks and the final norm are given by their names within the model."""

    dim: int
    blocks: dict[str, tuple[Step, ...]]
    final_norm: str | None

    @property
    def steps(self) -> list[Step]:
        return [step for steps in self.blocks.values() for step in steps]

    @property
    def needs_final_norm(self) -> bool:
        """Whether the model's own ordering is one that ends in a norm. The trace may not have found that norm."""
        return self.steps[-1].norm_out is None

    def own_ordering(self, at: Site) -> Ordering:
        """The ordering that the model has already."""
        places: dict[str, Any] = dict.fromkeys(self.steps[at.index].norms, True)
        return Ordering(**places, final_norm=self.needs_final_norm)

    def renamed(self, old_prefix: str, new_prefix: str) -> Self:
        def rename(name: str) -> str:
            return new_prefix + name.removeprefix(old_prefix) if name.startswith(old_prefix) else name

        final_norm = None if self.final_norm is None else rename(self.final_norm)
        return type(self)(self.dim, {rename(name): steps for name, steps in self.blocks.items()}, final_norm)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        """The blocks are stored as a list of pairs, because config.json sorts the keys of a dict."""
        blocks = {
            name: tuple(Step(**step | {"norms_in": tuple(step["norms_in"])}) for step in steps)
            for name, steps in values["blocks"]
        }
        return cls(values["dim"], blocks, values["final_norm"])

    def to_json(self) -> dict[str, Any]:
        blocks = [[name, [vars(step) for step in steps]] for name, steps in self.blocks.items()]
        return {"dim": self.dim, "blocks": blocks, "final_norm": self.final_norm}

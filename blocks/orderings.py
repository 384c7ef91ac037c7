"""Where the norm goes: the terms that a residual connection can have, and the built-in orderings of one stream."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeGuard

from .checks import check_count, check_finite, check_flag

PLACES = "norm_in", "norm_branch", "norm_out"
ALL_THREE = "A wrapper knows its whole place if you give it all three, as in layer=0, depth=6, sublayer=0."


@dataclass(frozen=True, kw_only=True)
class Ordering:
    """Says which norms and scales surround a sublayer F. Pass one as `ordering=`.

    Each wrapper maps tokens x of shape `[..., dim]` to y of the same shape. Terms that you leave out change nothing.

        y = norm_out(residual_scale * x + branch_scale * gate * layer_scale * norm_branch(F(input_scale * norm_in(x))))

    Args:
        norm_in: Whether the sublayer's input is normalized, as in pre-LN.
        norm_branch: Whether the sublayer's output is normalized before it is added.
        norm_out: Whether the sum is normalized, as in post-LN.
        final_norm: Whether a stack ends with one more norm. The ordering of its last sublayer decides.
        residual_scale: A fixed factor on x, where it bypasses the sublayer.
        input_scale: A fixed factor on the sublayer's input.
        init_scale: A factor on the initial value, output and feed-forward weights, but not on the query and key.
        gate: The starting value of a learned scalar on the sublayer's output, as in ReZero. The sublayers of a block
            that ask for the same value share one scalar.
        branch_scale: A fixed factor on the sublayer's output.
        layer_scale: The starting value of a learned vector on each sublayer's output (LayerScale, arXiv 2103.17239).
        parallel: Whether F is the sum of all the block's sublayers. The ordering of its first sublayer decides.

    Examples:
        >>> pre_ln_with_layer_scale = blocks.Ordering(norm_in=True, final_norm=True, layer_scale=0.1)
        >>> blocks.SublayerWrapper(64, pre_ln_with_layer_scale).layer_scale.shape
        torch.Size([64])
    """

    norm_in: bool = False
    norm_branch: bool = False
    norm_out: bool = False
    final_norm: bool = False
    residual_scale: float = 1.0
    input_scale: float = 1.0
    init_scale: float = 1.0
    gate: float | None = None
    branch_scale: float = 1.0
    layer_scale: float | None = None
    parallel: bool = False

    def __post_init__(self) -> None:
        for name in "norm_in", "norm_branch", "norm_out", "final_norm", "parallel":
            check_flag(name, getattr(self, name))
        for name in "residual_scale", "input_scale", "init_scale", "branch_scale":
            check_finite(name, getattr(self, name))
        for name in "gate", "layer_scale":
            if getattr(self, name) is not None:
                check_finite(name, getattr(self, name))


class UnknownPlace(ValueError):
    """An ordering has read a part of its position that the caller did not give."""


class Position:
    """Where a sublayer sits in a stack. An ordering that is a function gets one, and returns an `Ordering`.

    Each argument is also an attribute. Reading one that the caller did not give raises a `ValueError`.

    Args:
        layer: The number of the sublayer's block, from 0.
        depth: The number of blocks.
        sublayer: The sublayer's place in its block, from 0.
        sublayers: The number of sublayers in a block, or a list with the number for each block. The attribute is the
            number for this block.

    Examples:
        >>> def fading(at: blocks.Position) -> blocks.Ordering:
        ...     return blocks.Ordering(norm_in=True, branch_scale=1 / (at.layer + 1))
        >>> fading(blocks.Position(layer=3, depth=12)).branch_scale
        0.25
    """

    # Pickles may lack these.
    _sublayer: int | None = None
    _counts: tuple[int, ...] | None = None
    sublayers: int = 2

    def __init__(
        self, layer: int | None = None, depth: int | None = None, sublayer: int | None = None, sublayers: Any = 2
    ) -> None:
        self._layer, self._depth, self._sublayer = layer, depth, sublayer
        self._counts = tuple(sublayers) if is_a_list(sublayers) else None
        for count in set(self._counts or [sublayers]):
            check_count("Each number in sublayers" if self._counts else "sublayers", count)
        if self._counts:
            if depth not in (None, len(sublayers)):
                raise ValueError(
                    f"sublayers must have one number for each of depth={depth} blocks, got {len(sublayers)}."
                )
            self._depth = len(sublayers)
        elif depth is not None:
            check_count("depth", depth)
        _check_place("layer", layer, "depth", self._depth)
        self.sublayers = sublayers[self.layer] if self._counts else sublayers
        _check_place("sublayer", sublayer, "sublayers", self.sublayers)

    def moved_to(self, **place: Any) -> Self:
        """A copy in which these arguments differ."""
        own: dict[str, Any] = {"layer": self._layer, "depth": self._depth, "sublayer": self._sublayer}
        own["sublayers"], moved = self._counts or self.sublayers, copy.copy(self)
        Position.__init__(moved, **own | place)
        return moved

    @property
    def layer(self) -> int:
        return _known(self._layer, "the block's place. Pass layer=, counted from 0")

    @property
    def depth(self) -> int:
        return _known(self._depth, "the number of blocks. Pass depth=")

    @property
    def sublayer(self) -> int:
        return _known(self._sublayer, "the place in the block. Pass sublayer=, from 0")

    @property
    def index(self) -> int:
        """The number of this residual connection in the whole stack, from 0."""
        return self._steps_before(self.layer) + (self.sublayer if self.sublayers > 1 else 0)

    @property
    def steps(self) -> int:
        """The number of residual connections in the whole stack."""
        return self._steps_before(self.depth)

    def _steps_before(self, layer: int) -> int:
        return layer * self.sublayers if self._counts is None else int(sum(self._counts[:layer]))


def _known(number: int | None, what: str) -> int:
    if number is None:
        raise UnknownPlace(f"This ordering depends on {what}. {ALL_THREE}")
    return number


def is_a_list(value: Any) -> TypeGuard[Sequence[Any]]:
    """Whether an option has one value for each block. A tensor or an array serves as well."""
    return getattr(value, "ndim", 0) > 0 or (isinstance(value, Sequence) and not isinstance(value, str))


def _check_place(name: str, place: int | None, count_name: str, count: int | None) -> None:
    if place is not None:
        check_count(name, place, least=0)
        if count is not None and place >= count:
            raise ValueError(f"{name} counts from 0 and must be below {count_name}={count}, got {place}.")


def deepnorm(at: Position) -> Ordering:
    """Norm(a * x + F(x)), with smaller initial weights (arXiv 2203.00555). Its constants follow the number of steps."""
    return Ordering(norm_out=True, residual_scale=at.steps**0.25, init_scale=(4 * at.steps) ** -0.25)


def mix(at: Position) -> Ordering:
    """`post` in the first quarter of the blocks, then `pre` (arXiv 2412.13795)."""
    early = at.layer < at.depth // 4
    return Ordering(norm_out=early, norm_in=not early, final_norm=True)


def scaled_pre(at: Position) -> Ordering:
    """x + F(Norm(x) / sqrt(l)), with l counted from 1 (arXiv 2502.05795)."""
    return Ordering(norm_in=True, input_scale=(at.layer + 1) ** -0.5, final_norm=True)


ORDERINGS: dict[str, Ordering | Callable[[Position], Ordering]] = {
    "post": Ordering(norm_out=True),  # Norm(x + F(x)), arXiv 1706.03762
    "pre": Ordering(norm_in=True, final_norm=True),  # x + F(Norm(x)), arXiv 2002.04745
    "sandwich": Ordering(norm_in=True, norm_branch=True, final_norm=True),  # x + Norm(F(Norm(x))), arXiv 2502.02732
    "branch": Ordering(norm_branch=True, final_norm=True),  # x + Norm(F(x)), arXiv 2111.09883
    "deepnorm": deepnorm,
    "mix": mix,
    "scaled_pre": scaled_pre,
    "rezero": Ordering(gate=0.0),  # x + b * F(x), arXiv 2003.04887
    "parallel": Ordering(norm_in=True, parallel=True, final_norm=True),  # x + (F1 + F2)(Norm(x)), arXiv 2204.02311
}

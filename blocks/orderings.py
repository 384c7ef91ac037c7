"""Where the norm goes: the terms that a residual step can have, and the built-in orderings of one stream."""

from collections.abc import Callable
from dataclasses import dataclass

from .checks import check_count, check_finite, check_flag

ALL_THREE = "A wrapper knows its whole place if you give it all three, as in layer=0, depth=6, sublayer=0."


@dataclass(frozen=True, kw_only=True)
class Ordering:
    """Says which norms and scales surround a sublayer F. Pass one as `ordering=`.

    Each step maps tokens x of shape `[..., dim]` to y of the same shape. Terms that you leave out change nothing.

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


class Position:
    """Where a sublayer sits in a stack. An ordering that is a function gets one, and returns an `Ordering`.

    Each argument is also an attribute. Reading one that the caller did not give raises a `ValueError`.

    Args:
        layer: The number of the sublayer's block, from 0.
        depth: The number of blocks.
        sublayer: The sublayer's place in its block, from 0.
        sublayers: The number of sublayers in that block.

    Examples:
        >>> def fading(at: blocks.Position) -> blocks.Ordering:
        ...     return blocks.Ordering(norm_in=True, branch_scale=1 / (at.layer + 1))
        >>> fading(blocks.Position(layer=3, depth=12)).branch_scale
        0.25
    """

    def __init__(
        self, layer: int | None = None, depth: int | None = None, sublayer: int | None = None, sublayers: int = 2
    ) -> None:
        check_count("sublayers", sublayers)
        if depth is not None:
            check_count("depth", depth)
        _check_place("layer", layer, "depth", depth)
        _check_place("sublayer", sublayer, "sublayers", sublayers)
        self._layer, self._depth, self._sublayer, self.sublayers = layer, depth, sublayer, sublayers

    @property
    def layer(self) -> int:
        if self._layer is None:
            raise ValueError(f"This ordering depends on the block's place. Pass layer=, counted from 0. {ALL_THREE}")
        return self._layer

    @property
    def depth(self) -> int:
        if self._depth is None:
            raise ValueError(f"This ordering depends on the number of blocks. Pass depth=. {ALL_THREE}")
        return self._depth

    @property
    def sublayer(self) -> int:
        if self._sublayer is None:
            raise ValueError(f"This ordering depends on the place in the block. Pass sublayer=, from 0. {ALL_THREE}")
        return self._sublayer


def _check_place(name: str, place: int | None, count_name: str, count: int | None) -> None:
    if place is not None:
        check_count(name, place, least=0)
        if count is not None and place >= count:
            raise ValueError(f"{name} counts from 0 and must be below {count_name}={count}, got {place}.")


def deepnorm(at: Position) -> Ordering:
    """Norm(a * x + F(x)), with smaller initial weights (arXiv 2203.00555), for blocks of two sublayers."""
    return deepnorm_for(2 * at.depth)


def deepnorm_for(steps: int) -> Ordering:
    """DeepNet's constants follow the number of residual steps: 2N in an encoder, and 3M with cross-attention."""
    return Ordering(norm_out=True, residual_scale=steps**0.25, init_scale=(4 * steps) ** -0.25)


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

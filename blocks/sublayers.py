"""Self-attention and feed-forward: the F that a residual step wraps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

INITS = ("xavier", "normal")


class SwiGLU(nn.Module):
    """silu(gate) * value, for an input that holds the two side by side (arXiv 2002.05202)."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "gelu": nn.GELU, "swiglu": SwiGLU}


@torch.fx.wrap
def rotate(query: Tensor, key: Tensor, base: float) -> tuple[Tensor, Tensor]:
    """Rotary positions (arXiv 2104.09864) for [..., tokens, heads, d].

    Features i and i + d/2 of token t turn by the angle t * base^(-2i/d), so a score depends on the distance alone.
    """
    tokens, half = query.shape[-3], query.shape[-1] // 2
    wide: dict[str, Any] = {"dtype": torch.promote_types(query.dtype, torch.float32), "device": query.device}
    angles = torch.arange(tokens, **wide)[:, None, None] * base ** (-torch.arange(half, **wide) / half)
    angles = angles.expand(-1, query.shape[-2], -1)  # Broadcasting over heads would make the products' loops short.
    cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    return query * cos + query.roll(half, -1) * sin, key * cos + key.roll(half, -1) * sin


@dataclass(eq=False)
class Initialiser:
    """A linear map's `reset_parameters`. Its rows are `len(scales)` matrices, each drawn on its own and scaled."""

    parameters: dict[str, Any] = field(repr=False)  # Not the module: a cycle would keep its memory until a collection.
    scales: tuple[float, ...]
    init: str

    @torch.no_grad()
    def __call__(self) -> None:
        weight, bias = self.parameters.get("weight"), self.parameters.get("bias")
        if bias is not None:
            bias.zero_()
        if weight is None:  # Pruning or a parametrization computes it.
            return
        outputs, inputs = weight.shape[0] // len(self.scales), weight.shape[1]
        std = 0.02 if self.init == "normal" else (2 / (inputs + outputs)) ** 0.5
        if len(set(self.scales)) == 1:
            weight.normal_(std=std).mul_(self.scales[0])
        else:
            for matrix, scale in zip(weight.normal_(std=std).split(outputs), self.scales, strict=True):
                matrix.mul_(scale)


class Projection(nn.Linear):
    """Builds a linear map that knows its initialisation, so `reset_parameters` is right in any order of modules.

    The result is a plain `nn.Linear`, because quantization and Opacus look for that exact type.
    """

    def __init__(self, inputs: int, outputs: int, scales: tuple[float, ...], init: str, **options: Any) -> None:
        self.scales, self.init = scales, init
        super().__init__(inputs, outputs * len(scales), **options)

    def __setstate__(self, state: dict[str, Any]) -> None:  # For pickles of format 1.
        super().__setstate__(state)
        self._become_plain()

    def reset_parameters(self) -> None:
        self._become_plain()
        self.reset_parameters()

    def _become_plain(self) -> None:
        vars(self)["reset_parameters"] = Initialiser(self._parameters, self.scales, self.init)
        self.__class__ = nn.Linear  # type: ignore[assignment]


class SelfAttention(nn.Module):
    """Multi-head self-attention over [batch, tokens, dim]. `head_norm` builds the norms of QK-norm."""

    rotary_base: float | None = None  # For pickles from before it existed.

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        head_norm: Callable[[], nn.Module] | None,
        init_scale: float,
        rotary_base: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.heads, self.causal, self.rotary_base = heads, causal, rotary_base
        self.qkv = Projection(dim, dim, (1.0, 1.0, init_scale), **options)
        self.output = Projection(dim, dim, (init_scale,), **options)
        self.query_norm = head_norm() if head_norm else None
        self.key_norm = head_norm() if head_norm else None

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in (query, key, value))
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.rotary_base is not None:
            query, key = rotate(query, key, self.rotary_base)
        query, key, value = (part.transpose(-3, -2) for part in (query, key, value))
        mixed = _attend(query, key, value, padding_mask, self.causal)
        return self.output(mixed.transpose(-3, -2).flatten(-2))


@torch.fx.wrap
def _attend(query: Tensor, key: Tensor, value: Tensor, padding_mask: Tensor | None, causal: bool) -> Tensor:
    if padding_mask is None:
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal)
    visible = ~padding_mask[..., None, None, :]
    if causal:
        visible = visible & visible.new_ones(query.shape[-2], query.shape[-2]).tril()
    return F.scaled_dot_product_attention(query, key, value, visible)


class FeedForward(nn.Module):
    """output(activation(hidden(x))) for each token."""

    def __init__(self, dim: int, hidden_dim: int, activation: str, init_scale: float, **options: Any) -> None:
        super().__init__()
        matrices = 2 if activation == "swiglu" else 1
        self.hidden = Projection(dim, hidden_dim, (init_scale,) * matrices, **options)
        self.activation = ACTIVATIONS[activation]()
        self.output = Projection(hidden_dim, dim, (init_scale,), **options)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.hidden(x)))

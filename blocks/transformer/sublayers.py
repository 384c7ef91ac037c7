"""Self-attention, cross-attention and feed-forward: the F that a residual step wraps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..initialising import Initialising, claim
from ..interop import scale_rows
from ..kernels import steps
from ..kernels.step_operators import SWIGLU
from ..private import parameters_in
from . import caching, masks
from .caching import BlockCache, Memory
from .rotary import rotate, split_and_rotate

for _name in "rotate", "split_and_rotate", "swiglu":
    torch.fx.wrap(_name)
INITS = ("xavier", "normal")


def _has_two_halves(x: Tensor) -> bool:
    return x.dim() > 0 and x.shape[-1] > 0 and x.shape[-1] % 2 == 0


@steps.fused(SWIGLU, steps.Read, suits=_has_two_halves)
def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


class SwiGLU(nn.Module):
    """silu(gate) * value, for an input that holds the two side by side (arXiv 2002.05202)."""

    def __init__(self, backend: str = "auto") -> None:
        super().__init__()
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # TorchScript cannot compile the choice of a kernel.
            gate, value = x.chunk(2, -1)
            return F.silu(gate) * value
        return swiglu(x, backend=self.backend)


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "gelu": nn.GELU, "swiglu": SwiGLU}


@dataclass(eq=False)
class Initialiser:
    """A linear map's `reset_parameters`. Its rows are `len(scales)` matrices, each drawn on its own and scaled."""

    parameters: dict[str, Any] = field(repr=False)  # Not the module: a cycle would keep its memory until a collection.
    scales: tuple[float, ...]
    init: str
    sizes: tuple[int, ...] | None = None
    """The number of rows in each matrix, if they differ."""

    @torch.no_grad()
    def __call__(self) -> None:
        weight, bias = self.parameters.get("weight"), self.parameters.get("bias")
        if bias is not None:
            bias.zero_()
        if weight is None or weight.is_meta:  # Pruning or a parametrization may compute it.
            return
        rows, inputs = weight.shape
        sizes = self.sizes or [rows // len(self.scales)] * len(self.scales)
        deviations = [0.02 if self.init == "normal" else (2 / (inputs + size)) ** 0.5 for size in sizes]
        factors = []
        for size, scale, deviation in zip(sizes, self.scales, deviations, strict=True):
            factors += [float(scale) * (deviation / deviations[0])] * size
        scale_rows(weight.normal_(std=deviations[0]), factors)


def projection(
    inputs: int, matrices: list[tuple[int, float]], init: str, bias: bool = True, **placement: Any
) -> nn.Linear:
    """Build a linear map from several matrices, each given by its number of outputs and its initial scale.

    The map knows its initialisation, so calling every module's `reset_parameters` is right in any order.
    It is a plain `nn.Linear`, because quantization and Opacus look for that exact type.
    """
    sizes, scales = zip(*matrices, strict=True)
    linear = nn.Linear(inputs, sum(sizes), bias, device="meta")  # There its own initialisation draws no numbers.
    for name, parameter in list(linear.named_parameters()):
        setattr(linear, name, nn.Parameter(torch.empty(parameter.shape, **placement)))
    initialise_with(linear, scales, init, sizes if len(set(sizes)) > 1 else None)
    linear.reset_parameters()
    return linear


def initialise_with(linear: nn.Linear, *rule: Any) -> None:
    vars(linear)["reset_parameters"] = Initialiser(parameters_in(linear), *rule)


class SelfAttention(Initialising):
    """Multi-head self-attention over [batch, tokens, dim].

    `head_norm` builds the norms of QK-norm. With `kv_heads`, groups of query heads share their keys and values.
    `backend="reference"` keeps rotary positions in tensor operations.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        head_norm: Callable[[], nn.Module] | None,
        init_scale: float,
        rotary_base: float | None = None,
        kv_heads: int | None = None,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        self.backend = backend
        self.heads, self.kv_heads, self.causal, self.rotary_base = heads, kv_heads, causal, rotary_base
        kv_dim = dim // heads * (kv_heads or heads)
        self.qkv = projection(dim, [(dim, 1.0), (kv_dim, 1.0), (kv_dim, init_scale)], **options)
        self.output = projection(dim, [(dim, init_scale)], **options)
        self.query_norm: Any = head_norm() if head_norm else None
        self.key_norm: Any = head_norm() if head_norm else None
        claim(self.modules())

    def forward(
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        cache: BlockCache | None = None,
    ) -> Tensor:
        masks.check_padding(padding_mask, x)
        start = caching.first_place(cache, self.causal, attn_mask)
        kv_heads = self.kv_heads or self.heads
        grouped = kv_heads != self.heads
        all_heads = self.qkv(x).unflatten(-1, (self.heads + 2 * kv_heads, -1))
        base, has_norms = self.rotary_base, self.query_norm is not None and self.key_norm is not None
        if base is not None and not has_norms:
            query, key, value = split_and_rotate(all_heads, self.heads, kv_heads, base, start, backend=self.backend)
        else:
            query, key, value = all_heads.split([self.heads, kv_heads, kv_heads], -2)
        if has_norms:
            query, key = self.query_norm(query), self.key_norm(key)
            if base is not None:
                query, key = rotate(query, key, base, start, grouped)
        query, key, value = (part.transpose(-3, -2) for part in (query, key, value))
        key, value, padding_mask = caching.extend(cache, key, value, padding_mask)
        mixed = masks.attend(query, key, value, padding_mask, self.causal, attn_mask, start, grouped)
        return self.output(mixed.transpose(-3, -2).flatten(-2))


class CrossAttention(Initialising):
    """Attention from the tokens [batch, tokens, dim] to a memory [batch, memory tokens, dim], without positions."""

    def __init__(
        self,
        dim: int,
        heads: int,
        head_norm: Callable[[], nn.Module] | None,
        init_scale: float,
        kv_heads: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads = heads, kv_heads or heads
        kv_dim = dim // heads * self.kv_heads
        self.query = projection(dim, [(dim, 1.0)], **options)
        self.key_value = projection(dim, [(kv_dim, 1.0), (kv_dim, init_scale)], **options)
        self.output = projection(dim, [(dim, init_scale)], **options)
        self.query_norm = head_norm() if head_norm else None
        self.key_norm = head_norm() if head_norm else None
        claim(self.modules())

    def forward(
        self, x: Tensor, memory: Tensor | None, padding_mask: Tensor | None = None, cache: BlockCache | None = None
    ) -> Tensor:
        cached = cache.memory if isinstance(cache, BlockCache) else None
        is_left_out = memory is None
        if cached is not None and is_left_out:
            memory = cached.tokens
        memory = masks.checked_memory(memory, padding_mask, x)
        if cached is not None and padding_mask is None:
            padding_mask = cached.padding_for(memory)
        if cached is not None and (is_left_out or cached.is_of(memory)):
            key, value, stamp = cached.key, cached.value, cached.stamp
        else:
            key, value = self._keys_and_values(memory.to(x.dtype))
            stamp = caching.stamp_of(memory) if isinstance(cache, BlockCache) else None
        if isinstance(cache, BlockCache):
            cache.memory = Memory(memory, key, value, padding_mask, stamp)

        query = self.query(x).unflatten(-1, (self.heads, -1))
        if self.query_norm is not None:
            query = self.query_norm(query)
        grouped = self.kv_heads != self.heads
        mixed = masks.attend(query.transpose(-3, -2), key, value, padding_mask, causal=False, grouped=grouped)
        return self.output(mixed.transpose(-3, -2).flatten(-2))

    def _keys_and_values(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        key, value = self.key_value(memory).unflatten(-1, (2 * self.kv_heads, -1)).chunk(2, -2)
        if self.key_norm is not None:
            key = self.key_norm(key)
        return key.transpose(-3, -2), value.transpose(-3, -2)


class FeedForward(Initialising):
    """output(activation(hidden(x))) for each token."""

    def __init__(
        self, dim: int, hidden_dim: int, activation: str, init_scale: float, backend: str = "auto", **options: Any
    ) -> None:
        super().__init__()
        matrices = 2 if activation == "swiglu" else 1
        self.hidden = projection(dim, [(hidden_dim, init_scale)] * matrices, **options)
        self.activation = SwiGLU(backend) if activation == "swiglu" else ACTIVATIONS[activation]()
        self.output = projection(hidden_dim, [(dim, init_scale)], **options)
        claim(self.modules())

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.hidden(x)))

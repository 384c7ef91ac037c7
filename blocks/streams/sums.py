"""The designs' sums over streams, in tensor operations. Streams are [..., n, dim], and the weights float32 or wider.

Each has two forms. A matrix product builds only its result, where a broadcast builds every term before it adds them.
But a compiler fuses a broadcast, and does not fuse a product.
"""

from typing import Any

import torch
from torch import Tensor

from ..kernels.reference_only import why_reference_only
from ..kernels.steps import rounds_products, without_autocast


def takes_products(streams: Tensor, weights: Tensor) -> bool:
    """Half streams would have to be copied, and TF32 would round the streams at every step."""
    if why_reference_only(streams, weights):
        return False
    return streams.dtype == weights.dtype and not rounds_products(streams.device)


def product(left: Tensor, right: Tensor) -> Tensor:
    with without_autocast(left.device.type):
        return left @ right


def weighted_sum(streams: Tensor, pre: Tensor) -> Tensor:
    """sum_i pre_i H_i."""
    if takes_products(streams, pre):
        return product(pre[..., None, :], streams).squeeze(-2)
    return (pre[..., None] * streams).sum(-2).to(streams.dtype)


def mixed(streams: Tensor, mix: Tensor) -> Tensor:
    """For each j, sum_i mix_ij H_i. The terms are n times the streams, so here a copy of half streams pays."""
    wide = streams.to(mix.dtype)
    if takes_products(wide, mix):
        return product(mix.mT, wide).to(streams.dtype)
    return (mix[..., None] * streams[..., None, :]).sum(-3).to(streams.dtype)


def read_and_mix(streams: Tensor, pre: Tensor, mix: Tensor) -> tuple[Tensor, Tensor]:
    """`weighted_sum` and `mixed`, in one pass over the streams."""
    if why_reference_only(streams, mix):
        return weighted_sum(streams, pre), mixed(streams, mix)
    read, others = mixed(streams, torch.cat([pre[..., None], mix], -1)).split([1, streams.shape[-2]], -2)
    return read.squeeze(-2).clone(), others  # A view would keep the mixed streams until the backward pass.


def added(streams: Tensor, post: Tensor, branch: Tensor) -> Tensor:
    """H_j + post_j f."""
    if not takes_products(streams, post):
        return (streams + post[..., None] * branch[..., None, :]).to(streams.dtype)
    n, dim = streams.shape[-2:]
    with without_autocast(streams.device.type):
        flat = torch.baddbmm(streams.reshape(-1, n, dim), post.reshape(-1, n, 1), branch.reshape(-1, 1, dim))
    return flat.view(streams.shape)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """One number for each vector, [..., 1]. Autograd keeps no copy of x for it, in any dtype."""
    return _inverse_rms(x, eps) if why_reference_only(x) else _InverseRms.apply(x, eps)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    return (length.square() / x.shape[-1] + eps).rsqrt()


class _InverseRms(torch.autograd.Function):
    """Its gradient takes one pass over x, where that of `vector_norm` takes three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        result = _inverse_rms(x, eps)
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        x, result = ctx.saved_tensors
        return x * (gradient * result**3 / -x.shape[-1]), None

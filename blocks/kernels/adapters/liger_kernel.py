"""Liger's kernels for mHC, one adapter for each.

Liger's own autograd functions would pass the streams through float32, and take about 35 launches for the coefficients'
gradients, so we call the functions beneath them. All but Sinkhorn's add atomically in their backward pass.
"""

from typing import Any

import torch
from liger_kernel.ops import mhc as liger
from torch import Tensor

from ..steps import Tensors, rounds_products
from .adapter import Adapter

STREAMS, NUMBERS = slice(0, -2), slice(0, -1)
COUNTS = 2, 4, 8  # Two kernels hold all of a token's streams in one block, whose sizes must be powers of two.


def _dense(tensor: Tensor, axes: int) -> Tensor:
    """Contiguous, with its tokens on one axis before its last `axes`."""
    return tensor.contiguous().view(-1, *tensor.shape[-axes:])


def _empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape or like.shape)


class Projection(Adapter):
    token_axes = STREAMS, None
    uses_tf32 = True

    def suits(self, *inputs: Tensor) -> bool:
        """Liger multiplies in TF32, which float32 streams get only where PyTorch's own products would."""
        return inputs[0].itemsize == 2 or rounds_products(inputs[0].device)

    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        streams, weight = inputs
        columns = weight.T.contiguous()
        z, rstd = liger.mhc_mm_norm_fwd(_dense(streams, 2).flatten(1), columns, self.options["eps"])
        return z.view(*streams.shape[:-2], -1), (columns, z, rstd)

    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        streams, (grad_z,) = inputs[0], upstream
        grad_streams, grad_columns = liger.mhc_mm_norm_bwd(_dense(streams, 2).flatten(1), *kept, _dense(grad_z, 1))
        return grad_streams.view_as(streams), grad_columns.T.contiguous()


class Coefficients(Adapter):
    token_axes = NUMBERS, None, None
    is_deterministic = True

    def suits(self, *inputs: Tensor) -> bool:
        """These kernels index the history of Sinkhorn's rounds with 32 bits."""
        return self.options["n"] in COUNTS and inputs[0].numel() * self.options["rounds"] < 2**31

    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        (z, bias, scale), n, e = inputs, self.options["n"], self.options["e"]
        tokens, z = z.shape[:-1], _dense(z, 1)
        pre, post, mix, history = liger.mhc_split_sinkhorn_fwd(
            z,
            bias.contiguous(),
            *scale,
            tmax=self.options["rounds"],
            pre_eps=e,
            sinkhorn_eps=e,
            post_mult=2.0,
            out_hres=_empty(z, len(z), n, n).mT,  # As `MixAndAdd` needs it.
            return_hist=True,
        )
        return (pre.view(*tokens, n), post.view(*tokens, n), mix.view(*tokens, n, n)), (pre, post, history)

    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        (z, bias, scale), (pre, post, history), (grad_pre, grad_post, grad_mix) = inputs, kept, upstream
        n, e, rounds, flat = self.options["n"], self.options["e"], self.options["rounds"], _dense(z, 1)
        grad_mix = liger.mhc_sinkhorn_bwd(
            flat, bias.contiguous(), scale[2], _dense(grad_mix, 2), tmax=rounds, sinkhorn_eps=e, hist=history
        )
        grad_pre = torch.ops.aten.sigmoid_backward(grad_pre.reshape(-1, n), pre - e)
        grad_post = grad_post.reshape(-1, n) * post
        grad_post = torch.addcmul(grad_post, grad_post, post, value=-0.5)
        grad_logits = torch.cat([grad_pre, grad_post, grad_mix.flatten(1)], -1)

        grad_scale = (grad_logits * flat).view(-1, n + 2, n).sum((0, 2))  # For pre, post and each row of the mix.
        grad_scale[2].add_(grad_scale[3:].sum())
        scales = torch.cat([scale[0].expand(n), scale[1].expand(n), scale[2].expand(n * n)])
        return (grad_logits * scales).view_as(z), grad_logits.sum(0), grad_scale[:3]


class WeightedSum(Adapter):
    token_axes = STREAMS, NUMBERS

    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        streams, pre = inputs
        read = _empty(streams, *streams.shape[:-2], streams.shape[-1])
        liger.mhc_pre_fwd(_dense(streams, 2), _dense(pre, 1), out=_dense(read, 1))
        return read, ()

    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        (streams, pre), (grad_read,) = inputs, upstream
        grad_streams = _empty(streams)
        _, grad_pre = liger.mhc_pre_bwd(
            _dense(streams, 2), _dense(pre, 1), _dense(grad_read, 1), out_grad_x=_dense(grad_streams, 2)
        )
        return grad_streams, grad_pre.view_as(pre)


class MixAndAdd(Adapter):
    """Liger's mix is the transpose of ours."""

    token_axes = STREAMS, NUMBERS, STREAMS, NUMBERS

    def suits(self, *inputs: Tensor) -> bool:
        return inputs[0].shape[-2] in COUNTS

    def _arranged(self, streams: Tensor, post: Tensor, mix: Tensor, branch: Tensor) -> Tensors:
        return _dense(streams, 2), _dense(branch, 1), _dense(post, 1), _dense(mix.mT, 2)

    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        written = _empty(inputs[0])
        liger.mhc_post_res_fwd(*self._arranged(*inputs), out=_dense(written, 2))
        return written, ()

    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        streams, post, mix, branch = inputs
        grad_streams, grad_branch = _empty(streams), _empty(branch)
        grad_post, grad_mix = mix.new_zeros(post.numel() + mix.numel()).split([post.numel(), mix.numel()])
        grad_post, grad_mix = grad_post.view(post.shape), grad_mix.view(mix.shape)
        liger.mhc_post_res_bwd(
            *self._arranged(*inputs),
            _dense(upstream[0], 2),
            out_grad_x=_dense(grad_streams, 2),
            out_grad_f=_dense(grad_branch, 1),
            out_grad_hpost=_dense(grad_post, 1),
            out_grad_hres=_dense(grad_mix, 2).mT,
        )
        return grad_streams, grad_post, grad_mix, grad_branch

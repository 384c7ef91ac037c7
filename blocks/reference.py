"""The definition of Add & Norm (Attention Is All You Need, section 3.1), in tensor reductions.

>>> z = torch.tensor([1.0, 2.0, 3.0]) + torch.tensor([0.0, 1.0, 2.0])  # x + sublayer(x)
>>> centered = z - z.mean(-1, keepdim=True)
>>> centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
tensor([-1.2247,  0.0000,  1.2247])
>>> layer_norm(z, None, None, 1e-5)
tensor([-1.2247,  0.0000,  1.2247])

In floating point those three lines fail in three ways, and the code adds one step for each:

- Half types cannot hold the sums, so the work is done in float32 and rounded once.
- Squares of large values overflow, so the token is first scaled by a power of two, which is exact.
- The mean is rounded, and under a large offset that error outweighs the token's own spread.
  So a rough mean is subtracted, and the small remainder is centred again.

The result depends on neither the scale nor the rough mean, so both are detached.
"""

import torch
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """weight * (x - mean) / sqrt(var + eps) + bias, over the last axis."""
    z = widen(x)
    low, high = z.detach().amin(-1, keepdim=True), z.detach().amax(-1, keepdim=True)
    scale = shrinking_power_of_two(high / 2 - low / 2)
    z = z * scale
    z = z - z.detach().mean(-1, keepdim=True).clamp(low * scale, high * scale)  # Exact for a constant token.
    z = z - z.mean(-1, keepdim=True)
    return _normalize(z, weight, bias, eps * scale * scale).to(x.dtype)


def post_norm_residual(
    x: Tensor, sublayer_output: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """LayerNorm(x + sublayer_output)."""
    return layer_norm(x + sublayer_output, weight, bias, eps)


def rms_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) + bias, over the last axis."""
    z = widen(x)
    scale = shrinking_power_of_two(z.detach().abs().amax(-1, keepdim=True))
    return _normalize(z * scale, weight, bias, eps * scale * scale).to(x.dtype)


def _normalize(z: Tensor, weight: Tensor | None, bias: Tensor | None, eps: Tensor) -> Tensor:
    y = z / ((z * z).mean(-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)


def widen(x: Tensor) -> Tensor:
    # Contiguous, because the order of a sum, and so its last bit, follows the strides.
    return x.to(torch.float64 if x.dtype == torch.float64 else torch.float32).contiguous()


def shrinking_power_of_two(size: Tensor) -> Tensor:
    """1, or the power that brings `size` into the lowest quarter of the exponents. It is chosen: `pow` may round."""
    step = 256 if size.dtype == torch.float64 else 32
    scale = torch.ones_like(size)
    for exponent in step, 2 * step, 3 * step:
        scale = scale.masked_fill(size >= 2.0**exponent, 2.0**-exponent)
    return scale

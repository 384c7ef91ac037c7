"""The definition of the norm (Attention Is All You Need, section 3.1). All that is not a kernel computes with it.

>>> z = torch.tensor([1.0, 2.0, 3.0]) + torch.tensor([0.0, 1.0, 2.0])  # x + sublayer(x)
>>> centered = z - z.mean(-1, keepdim=True)
>>> centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt()
tensor([-1.2247,  0.0000,  1.2247])
>>> normalize(z, None, None, 1e-5, center=True)
tensor([-1.2247,  0.0000,  1.2247])

In floating point those three lines fail in three ways, and the code adds one step for each:

- Half types cannot hold the sums, so the work is done in float32 and rounded once.
- Squares of large values overflow, so the token is first scaled by a power of two, which is exact.
- The mean is rounded, and under a large offset that error outweighs the token's own spread.
  So the float nearest the mean is subtracted, and the small remainder is centred again.

The result depends on neither the scale nor the rough mean, so both are detached. Sums that do not wait for each other
share a pass under a compiler, which so reads a token three times.
"""

import torch
from torch import Tensor


def normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """weight * (x - mean) / sqrt(var + eps) + bias, over the last axis. RMSNorm does not `center`, so its mean is 0."""
    y = standardize(x, eps, center)[0]
    y = y if weight is None else y * weight.to(y.dtype)
    return (y if bias is None else y + bias.to(y.dtype)).to(x.dtype)


def standardize(x: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor, Tensor]:
    """(x - mean) / sqrt(var + eps), and two factors whose product is 1 / sqrt(var + eps)."""
    z = widen(x)
    if center:
        scale, rough_mean = _scale_and_rough_mean(z.detach())
        z = z * scale - rough_mean
        mean = z.mean(-1, keepdim=True)
        variance = (z * z).mean(-1, keepdim=True) - mean * mean  # This mean is tiny, so it costs at most one bit.
        z = z - mean
    else:
        scale = shrinking_power_of_two(z.detach().abs().amax(-1, keepdim=True))
        z = z * scale
        variance = (z * z).mean(-1, keepdim=True)
    rstd = (variance + eps * scale * scale).sqrt().reciprocal()  # The derivative of rsqrt can overflow.
    return z * rstd, rstd, scale


def _scale_and_rough_mean(z: Tensor) -> tuple[Tensor, Tensor]:
    first = z.narrow(-1, 0, 1)  # A distance from this feature is exact under any offset.
    shares = (z * 0.25 - first * 0.25) * (1 / z.shape[-1])  # Quartered, so that no sum overflows.
    scale = shrinking_power_of_two(shares.abs().sum(-1, keepdim=True))
    return scale, first * scale + shares.sum(-1, keepdim=True) * (4 * scale)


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

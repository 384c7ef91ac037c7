"""LayerNorm in the form that a compiler fuses best: three passes over a token, where the reference takes five.

Sums that do not wait for each other share a pass. The first pass measures each feature's distance from the token's
first feature, which is exact under any offset. That gives the scale, and the float nearest the mean. The second pass
measures from that float. No feature is nearer to the mean, so subtracting the remainder's square costs at most a bit.
"""

from torch import Tensor

from ..reference import shrinking_power_of_two, widen


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`reference.layer_norm`, up to rounding."""
    z = widen(x)
    first = z.detach()[..., :1]
    shares = (z.detach() * 0.25 - first * 0.25) * (1 / z.shape[-1])  # Quartered, so that no sum overflows.
    scale = shrinking_power_of_two(shares.abs().sum(-1, keepdim=True))
    rough_mean = first * scale + shares.sum(-1, keepdim=True) * (4 * scale)

    z = z * scale - rough_mean
    mean = z.mean(-1, keepdim=True)
    variance = (z * z).mean(-1, keepdim=True) - mean * mean

    y = (z - mean) * (variance + eps * scale * scale).sqrt().reciprocal()  # The derivative of rsqrt can overflow.
    y = y if weight is None else y * weight.to(y.dtype)
    return (y if bias is None else y + bias.to(y.dtype)).to(x.dtype)

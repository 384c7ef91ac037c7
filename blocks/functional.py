"""The public functions.

All take tokens of shape [..., D] and normalize the last axis. `weight` and `bias` are [D] or None. `backend` is
"reference" (tensor reductions), "fused" (our kernel, or an error saying why not) or "auto" (fused where it applies).
With `memory_efficient`, the backward pass works from the output instead of the input wherever that is as accurate. This
saves memory if the next layer keeps the output anyway, and the output may then not be changed in place.
"""

import torch
from torch import Tensor

from .checks import check_flag, not_a_tensor
from .kernels.choice import normalize

# Pickled FX graphs call `normalize` from this module, with its arguments in their present order.
torch.fx.wrap("normalize")
CENTERED, UNCENTERED = True, False


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
    memory_efficient: bool = False,
) -> Tensor:
    """weight * (x - mean) / sqrt(var + eps) + bias for each token (Ba et al., arXiv 1607.06450)."""
    return normalize(x, None, weight, bias, eps, CENTERED, backend, memory_efficient=memory_efficient)[0]


def layer_norm_forward(x: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`layer_norm` under the textbook's names."""
    return layer_norm(x, gamma, beta, eps)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float | None = None, *, backend: str = "auto", memory_efficient: bool = False
) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) for each token (Zhang and Sennrich, arXiv 1910.07467).

    `eps=None` is PyTorch's default: float64's machine epsilon for float64, and float32's for the rest.
    """
    return normalize(x, None, weight, None, eps, UNCENTERED, backend, memory_efficient=memory_efficient)[0]


def post_norm_residual(
    x: Tensor,
    sublayer_output: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
    memory_efficient: bool = False,
) -> Tensor:
    """LayerNorm(x + sublayer_output): the original Transformer's Add & Norm (arXiv 1706.03762, section 3.1)."""
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    return normalize(x, sublayer_output, weight, bias, eps, CENTERED, backend, memory_efficient=memory_efficient)[0]


def add_norm(
    x: Tensor,
    sublayer_output: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    backend: str = "auto",
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """(Norm(x + sublayer_output), x + sublayer_output) from one pass, with gradients through both.

    A pre-norm model feeds the first to its next sublayer and carries the second on. `center=False` is RMSNorm.
    """
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    check_flag("center", center)
    results = normalize(
        x, sublayer_output, weight, bias, eps, bool(center), backend, keep_sum=True, memory_efficient=memory_efficient
    )
    return results[0], results[1]

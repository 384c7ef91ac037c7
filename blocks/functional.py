"""The functions normalize each *token*, which is one vector of D features along the last axis.

- Tensors may have any strides. Their dtype is float32, float64, bfloat16 or float16, and float32 may be mixed with one
  of the two half types. The result has the dtype of `x + sublayer_output`, under autocast too.
- The variance is divided by D, as in PyTorch.
- A wrong shape, dtype, device, eps or name raises `ValueError` or `TypeError`. A tensor whose storage has been freed
  raises `RuntimeError`.

`backend` chooses the code that does the work:

- `"auto"` runs our CPU or CUDA kernel. Other devices get the reference, and keep only its input for the backward
  pass. `torch.compile` gets the CPU kernel for large inputs, and the reference otherwise. Exports, tracers and
  `torch.func` always get the reference.
- `"fused"` runs the kernel, or raises an error that says why it cannot. That applies to the norms only: a design's
  reads and writes, rotary positions and SwiGLU run as under `"auto"`.
- `"reference"` runs the definition in plain tensor operations. It works on any device, for derivatives of any order.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import check_flag, not_a_tensor
from .kernels.choice import normalize

# Pickled FX graphs call `normalize` from this module, with its arguments in their present order.
torch.fx.wrap("normalize")
CENTERED, UNCENTERED = True, False
NO_SUM = False  # Always passed, because Dynamo fails on a default of a marked function inside `torch.cond`.


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
    memory_efficient: bool = False,
) -> Tensor:
    """Normalize each token to mean 0 and variance 1, then scale and shift it (Ba et al., arXiv 1607.06450).

    The result is `weight * (x - mean) / sqrt(var + eps) + bias`, and has the shape of `x`.

    Args:
        x: The tokens, of shape `[..., D]`.
        weight: The gain of each feature, of shape `[D]`, or None for a gain of 1.
        bias: The shift of each feature, of shape `[D]`, or None for no shift.
        eps: A small positive number that is added to the variance.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> blocks.layer_norm(torch.tensor([1.0, 3.0, 5.0]), weight=None, bias=None)
        tensor([-1.2247,  0.0000,  1.2247])
    """
    return normalize(x, None, weight, bias, eps, CENTERED, backend, NO_SUM, memory_efficient)[0]


def layer_norm_forward(x: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float = 1e-5) -> Tensor:
    """Compute `layer_norm` with the names that textbooks use. The result has the shape of `x`.

    Args:
        x: The tokens, of shape `[..., D]`.
        gamma: The gain of each feature, of shape `[D]`, or None for a gain of 1.
        beta: The shift of each feature, of shape `[D]`, or None for no shift.
        eps: A small positive number that is added to the variance.

    Examples:
        >>> blocks.layer_norm_forward(torch.tensor([1.0, 3.0, 5.0]), gamma=torch.ones(3), beta=torch.ones(3))
        tensor([-0.2247,  1.0000,  2.2247])
    """
    return layer_norm(x, gamma, beta, eps)


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float | None = None, *, backend: str = "auto", memory_efficient: bool = False
) -> Tensor:
    """Divide each token by its root mean square, then scale it (Zhang and Sennrich, arXiv 1910.07467).

    The result is `weight * x / sqrt(mean(x^2) + eps)`, and has the shape of `x`.

    Args:
        x: The tokens, of shape `[..., D]`.
        weight: The gain of each feature, of shape `[D]`, or None for a gain of 1.
        eps: A small positive number that is added to the mean square. None is PyTorch's default: the machine
            epsilon of float64 for a float64 input, and that of float32 for any other.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> blocks.rms_norm(torch.tensor([1.0, 7.0]), weight=None)
        tensor([0.2000, 1.4000])
    """
    return normalize(x, None, weight, None, eps, UNCENTERED, backend, NO_SUM, memory_efficient)[0]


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
    """Add and normalize in one pass: the original Transformer's Add & Norm (arXiv 1706.03762, section 3.1).

    The result is `layer_norm(x + sublayer_output, ...)`, and has the shape of `x`.

    Args:
        x: The tokens, of shape `[..., D]`.
        sublayer_output: A tensor of the same shape as `x`. The two never broadcast.
        weight: The gain of each feature, of shape `[D]`, or None for a gain of 1.
        bias: The shift of each feature, of shape `[D]`, or None for no shift.
        eps: A small positive number that is added to the variance.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> x, sublayer_output = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.0, 1.0, 2.0])
        >>> blocks.post_norm_residual(x, sublayer_output, weight=None, bias=None)
        tensor([-1.2247,  0.0000,  1.2247])
    """
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    return normalize(x, sublayer_output, weight, bias, eps, CENTERED, backend, NO_SUM, memory_efficient)[0]


def post_rms_residual(x: Tensor, sublayer_output: Tensor, weight: Tensor | None, eps: Any, **options: Any) -> Tensor:
    """`rms_norm(x + sublayer_output, ...)` in one pass, for the wrappers."""
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    return normalize(x, sublayer_output, weight, None, eps, UNCENTERED, keep_sum=NO_SUM, **options)[0]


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
    """Add and normalize in one pass, and return both the normalized sum and the sum itself.

    Both results have the shape of `x`, and gradients flow through both. A pre-LN model feeds the first to its next
    sublayer, and carries the second on as its residual stream.

    Args:
        x: The tokens, of shape `[..., D]`.
        sublayer_output: A tensor of the same shape as `x`. The two never broadcast.
        weight: The gain of each feature, of shape `[D]`, or None for a gain of 1.
        bias: The shift of each feature, of shape `[D]`, or None for no shift.
        eps: A small positive number that is added to the variance.
        center: True subtracts the mean, as LayerNorm does. False does not, which gives RMSNorm.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> blocks.add_norm(torch.tensor([1.0, 3.0]), torch.tensor([0.0, 4.0]), weight=None, center=False)
        (tensor([0.2000, 1.4000]), tensor([1., 7.]))
    """
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    check_flag("center", center)
    results = normalize(
        x, sublayer_output, weight, bias, eps, bool(center), backend, keep_sum=True, memory_efficient=memory_efficient
    )
    return results[0], results[1]

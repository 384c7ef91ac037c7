"""The public functions: they check their arguments and choose a back end.

All take tokens of shape [..., D] and normalize the last axis. `weight` and `bias` are [D] or None. `backend` is
"reference" (tensor reductions), "fused" (our kernel, or an error saying why not) or "auto" (fused where it applies).
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import reference
from .checks import BACKENDS, check_choice, check_eps, check_tensors, not_a_tensor
from .kernels import fused
from .kernels.eligibility import CPU, device_obstacle, is_usual_call, kernels_for, obstacle

_TINY = torch.finfo(torch.float32).tiny


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float = 1e-5, *, backend: str = "auto"
) -> Tensor:
    """weight * (x - mean) / sqrt(var + eps) + bias for each token (Ba et al., arXiv 1607.06450)."""
    return normalize(x, None, weight, bias, eps, True, backend, False)[0]


def layer_norm_forward(x: Tensor, gamma: Tensor | None, beta: Tensor | None, eps: float = 1e-5) -> Tensor:
    """`layer_norm` under the textbook's names."""
    return layer_norm(x, gamma, beta, eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float | None = None, *, backend: str = "auto") -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) for each token (Zhang and Sennrich, arXiv 1910.07467).

    `eps=None` is PyTorch's default: float64's machine epsilon for float64, and float32's for the rest.
    """
    return normalize(x, None, weight, None, eps, False, backend, False)[0]


def post_norm_residual(
    x: Tensor,
    sublayer_output: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
) -> Tensor:
    """LayerNorm(x + sublayer_output): the original Transformer's Add & Norm (arXiv 1706.03762, section 3.1)."""
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    return normalize(x, sublayer_output, weight, bias, eps, True, backend, False)[0]


def add_norm(
    x: Tensor,
    sublayer_output: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    center: bool = True,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """(Norm(x + sublayer_output), x + sublayer_output) from one pass, with gradients through both.

    A pre-norm model feeds the first to its next sublayer and carries the second on. `center=False` is RMSNorm.
    """
    if sublayer_output is None:
        raise not_a_tensor("sublayer_output", None)
    results = normalize(x, sublayer_output, weight, bias, eps, bool(center), backend, True)
    return results[0], results[1]


@torch.fx.wrap
def normalize(
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
    backend: str,
    keep_sum: bool,
) -> tuple[Tensor, Any]:
    """Every public function and module ends here. Returns the normalized tokens and, with `keep_sum`, x + s."""
    if type(eps) is not float or not _TINY <= eps <= 1e30:
        eps = _usable_eps(eps, x, center)
    if backend in ("auto", "fused") and is_usual_call(x, s, weight, bias) and (kernels := kernels_for(CPU)):
        return fused.normalize(x, s, weight, bias, eps, center, keep_sum, kernels)
    if getattr(x, "is_nested", False):
        z = x if s is None else x + s
        return _map_nested(lambda tokens: normalize(tokens, None, weight, bias, eps, center, backend, False)[0], z), z
    check_choice("backend", backend, BACKENDS)
    if torch.jit.is_tracing():  # Sizes are tensors in a trace, and comparing them warns.
        with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
            check_tensors(x, s, weight, bias)
    else:
        check_tensors(x, s, weight, bias)

    if backend == "fused" and torch.compiler.is_dynamo_compiling():  # The kernel runs between two compiled graphs.
        return torch.compiler.disable(normalize)(x, s, weight, bias, eps, center, backend, keep_sum)
    if backend != "reference":
        reason = obstacle((x, s, weight, bias)) or device_obstacle(x, backend == "auto")
        if reason is None:
            x, s, weight, bias = fused.arrange(x, s, weight, bias)
            return fused.normalize(x, s, weight, bias, eps, center, keep_sum, kernels_for(x.device))
        if backend == "fused":
            raise ValueError(f'backend="fused" cannot run because {reason}. Use backend="auto".')
    z = x if s is None else x + s
    return (reference.layer_norm if center else reference.rms_norm)(z, weight, bias, eps), z


def _usable_eps(eps: Any, x: Any, center: bool) -> float:
    precision = torch.finfo(torch.float64 if getattr(x, "dtype", None) == torch.float64 else torch.float32)
    if eps is None and not center:
        return precision.eps
    return max(check_eps(eps), precision.tiny)  # A smaller one would round to zero.


def _map_nested(function: Callable[[Tensor], Tensor], z: Any) -> Tensor:
    """nn.TransformerEncoder turns a padded batch into a nested tensor."""
    if z.layout != torch.jagged:
        return torch.nested.as_nested_tensor([function(part) for part in z.unbind()])
    ragged_axis = next(axis for axis, size in enumerate(z.shape) if isinstance(size, torch.SymInt))
    return torch.nested.nested_tensor_from_jagged(function(z.values()), z.offsets(), z.lengths(), ragged_axis)

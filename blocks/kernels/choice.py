"""Chooses the back end: a kernel where one may run, and else the definition."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.overrides import has_torch_function_unary

from .. import reference
from ..checks import BACKENDS, check_choice, check_eps, check_flag, check_memory, check_tensors, untraced
from ..interop import map_nested, onnx_norm, whole_features
from ..private import is_intercepted
from . import devices, in_graph
from .autograd import run_and_record
from .reference_only import PLAIN, TRACED, why_reference_only

_TINY = torch.finfo(torch.float32).tiny


def normalize(
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
    backend: str,
    keep_sum: bool = False,
    memory_efficient: bool = False,
) -> tuple[Tensor, Any]:
    """Every public function and module ends here. Returns the normalized tokens and, with `keep_sum`, x + s."""
    if type(eps) is not float or not _TINY <= eps <= 1e30:
        eps = _usable_eps(eps, x, center)
    if type(memory_efficient) is not bool:
        check_flag("memory_efficient", memory_efficient)
    options = eps, center, backend, keep_sum, memory_efficient

    # For a small input each line of Python counts. A kernel checks its own arguments, so it is simply tried.
    is_watched = is_dynamo_compiling() or is_intercepted() or has_torch_function_unary(x)
    is_plain = type(x) is Tensor and type(s) in PLAIN and type(weight) in PLAIN and type(bias) in PLAIN
    may_try = is_plain and not is_watched and (backend == "auto" or backend == "fused")
    if may_try and (results := run_and_record(devices.attempt, x, s, weight, bias, options)):
        return results

    check_memory(x=x, sublayer_output=s, weight=weight, bias=bias)
    if getattr(x, "is_nested", False):
        z = x if s is None else x + s
        return map_nested(lambda tokens: normalize(tokens, None, weight, bias, *options)[0], z), z
    check_choice("backend", backend, BACKENDS)
    with untraced():
        check_tensors(x, s, weight, bias)

    reason = why_reference_only(x, s, weight, bias)
    if backend != "reference" and reason is None:
        return run_and_record(devices.run, *_arranged(x, s, weight, bias), options)
    if backend == "fused" and is_dynamo_compiling():  # The kernel runs between two compiled graphs.
        return torch.compiler.disable(normalize)(x, s, weight, bias, *options)
    if backend == "fused":
        raise devices.refusal(reason)
    if backend == "auto" and is_dynamo_compiling() and not is_exporting() and in_graph.suits(x, s, weight, bias):
        return torch.ops.addnorm.differentiable(*_arranged(x, s, weight, bias), eps, center, keep_sum)
    z = x if s is None else x + s
    if backend == "auto" and reason == TRACED and torch.onnx.is_in_onnx_export():
        return onnx_norm(z, weight, bias, eps, center), z
    return reference.normalize(whole_features(z), whole_features(weight), whole_features(bias), eps, center), z


def _arranged(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> tuple[Any, Any, Any, Any]:
    """As kernels take them: x contiguous and in the result's dtype, and both parameters in that or in float32."""
    if s is not None and s.dtype != x.dtype and s.dtype == torch.float32:
        x, s = s, x
    if any(tensor is not None and tensor.dtype == torch.float32 for tensor in (x, weight, bias)):
        weight, bias = None if weight is None else weight.float(), None if bias is None else bias.float()
    return x.contiguous(), s, weight, bias


def _usable_eps(eps: Any, x: Any, center: bool) -> float:
    precision = torch.finfo(torch.float64 if getattr(x, "dtype", None) == torch.float64 else torch.float32)
    if eps is None and not center:
        return precision.eps
    return max(check_eps(eps), precision.tiny)  # A smaller one would round to zero.

"""Chooses the back end: the reference under tracers, the quickest form under a compiler, else a kernel if any."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.overrides import has_torch_function_unary

from .. import reference
from ..checks import BACKENDS, check_choice, check_eps, check_flag, check_memory, check_tensors, untraced
from ..interop import map_nested, onnx_norm, whole_features
from . import devices, in_graph, operators, three_passes
from .autograd import record, record_output
from .operators import registered_on_cpu, registered_on_cuda
from .private import is_intercepted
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
    """Every public function and module ends here. Returns the normalized tokens and, with `keep_sum`, x + s.

    For a small input each line of Python counts. So the operator, which checks its own arguments, is simply tried,
    unless a compiler, a mode or a tensor subclass is involved. If it returns None, the call goes to `_choose`.
    """
    if type(eps) is not float or not _TINY <= eps <= 1e30:
        eps = _usable_eps(eps, x, center)
    if type(memory_efficient) is not bool:
        check_flag("memory_efficient", memory_efficient)
    if (
        (backend == "auto" or backend == "fused")
        and not (is_dynamo_compiling() or is_intercepted() or has_torch_function_unary(x))
        and type(x) is Tensor
        and type(s) in PLAIN
        and type(weight) in PLAIN
        and type(bias) in PLAIN
        and "norm" in (registered_on_cpu if x.is_cpu else registered_on_cuda if x.is_cuda else ())
    ):
        needs_gradient = is_grad_enabled() and (
            x.requires_grad
            or (weight is not None and weight.requires_grad)
            or (s is not None and s.requires_grad)
            or (bias is not None and bias.requires_grad)
        )
        if memory_efficient and needs_gradient and x.is_cpu:
            if "norm_and_rstd" not in registered_on_cpu:
                return _choose(x, s, weight, bias, eps, center, backend, keep_sum, memory_efficient)
            results = _keeping_output((x, s, weight, bias), eps, center, backend, keep_sum)
            if results is not None:
                return results
        if s is not None and (keep_sum or needs_gradient):
            y, z = operators.add_norm(x, s, weight, bias, eps, center)
        elif center:  # The default, which PyTorch need not convert.
            y, z = operators.norm(x, s, weight, bias, eps), None
        else:
            y, z = operators.norm(x, s, weight, bias, eps, center), None
        if y is not None and needs_gradient:
            return record(x.contiguous() if s is None else x, s, weight, bias, (y, z, eps, center, backend))
        if y is not None:
            return y, z
    return _choose(x, s, weight, bias, eps, center, backend, keep_sum, memory_efficient)


def _keeping_output(tensors: tuple[Any, ...], eps: float, center: bool, backend: str, keep_sum: bool) -> Any:
    """The results of `normalize` with the output saved, or None if the input has to be saved instead."""
    y, z, rstd = operators.norm_and_rstd(*tensors, eps, center, keep_sum)
    if y is None:
        return None
    # The backward pass undoes these values, and autograd misses a change through `.data` or by a fused optimizer.
    copies = [None if parameter is None else parameter.clone() for parameter in tensors[2:]]
    return record_output(*tensors[:2], *copies, (y, z, rstd, center, backend))[:2]


def _choose(
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    backend: str,
    keep_sum: bool,
    memory_efficient: bool,
) -> tuple[Tensor, Any]:
    check_memory(x=x, sublayer_output=s, weight=weight, bias=bias)
    if getattr(x, "is_nested", False):
        z = x if s is None else x + s
        options = eps, center, backend, False, memory_efficient
        return map_nested(lambda tokens: normalize(tokens, None, weight, bias, *options)[0], z), z
    check_choice("backend", backend, BACKENDS)
    with untraced():
        check_tensors(x, s, weight, bias)

    reason = why_reference_only(x, s, weight, bias)
    if backend != "reference" and reason is None:
        tensors = _arranged(x, s, weight, bias)
        needs_gradient = is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
        keeps_output = memory_efficient and needs_gradient and x.is_cpu
        if keeps_output and devices.prepare("norm_and_rstd", (*tensors, eps, center), insist=False) is None:
            results = _keeping_output(tensors, eps, center, backend, keep_sum)
            if results is not None:
                return results
        if s is not None and (keep_sum or needs_gradient):
            results = devices.run("add_norm", backend, *tensors, eps, center)
        else:
            results = devices.run("norm", backend, *tensors, eps, center), None
        return record(*tensors, (*results, eps, center, backend)) if needs_gradient else results
    if backend == "fused" and is_dynamo_compiling():  # The kernel runs between two compiled graphs.
        return torch.compiler.disable(normalize)(x, s, weight, bias, eps, center, backend, keep_sum, memory_efficient)
    if backend == "fused":
        raise devices.refusal(reason)

    is_compiled = backend == "auto" and is_dynamo_compiling() and not is_exporting()
    if is_compiled and in_graph.suits(x, s, weight, bias):
        return torch.ops.addnorm.differentiable(*_arranged(x, s, weight, bias), eps, center, keep_sum)
    z = x if s is None else x + s
    if backend == "auto" and reason == TRACED and torch.onnx.is_in_onnx_export():
        return onnx_norm(z, weight, bias, eps, center), z
    layer_norm = three_passes.layer_norm if is_compiled else reference.layer_norm
    formula = layer_norm if center else reference.rms_norm
    return formula(whole_features(z), whole_features(weight), whole_features(bias), eps), z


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

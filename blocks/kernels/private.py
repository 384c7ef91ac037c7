"""The private names of PyTorch that the kernels use. If one changes, `auto` falls back.

Code outside `kernels/` also relies on a few, such as `nn.Module._parameters` and `_apply`, and has no fallback.
Those of Numba are in `cpu/pipeline.py`.
"""

import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad


def is_in_transform() -> bool:
    try:
        return torch._C._are_functorch_transforms_active()
    except AttributeError as error:
        return _assume_so(error)


def is_in_forward_mode() -> bool:
    try:
        return forward_ad._current_level >= 0
    except AttributeError as error:
        return _assume_so(error)


def is_intercepted() -> bool:
    """Whether forward mode or any dispatch mode is active."""
    try:
        return forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack() > 0
    except AttributeError as error:
        return _assume_so(error)


def is_faking() -> bool:
    """Whether a `FakeTensorMode` is active, which takes real tensors for fake ones too."""
    try:
        return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    except AttributeError as error:
        return _assume_so(error)


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing, offloading or the like takes the tensors that are saved for the backward pass."""
    try:
        return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    except AttributeError as error:
        return _assume_so(error)


def version_of(tensor: torch.Tensor) -> int:
    """Counts the changes in place, and does so for the tensor's views as well."""
    return getattr(tensor, "_version", 0)


def unwatched() -> AbstractContextManager[Any]:
    """Hides the operations inside from dispatch modes."""
    try:
        return torch._C._DisableTorchDispatch()
    except AttributeError as error:
        _assume_so(error)
        return nullcontext()


def watching(note: Callable[[Any, Any, Any], None]) -> AbstractContextManager[Any]:
    """Inside, `note` gets each operator that runs, with its arguments and its result."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            note(operator, args, result)
            return result

    return Watching()


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, for callers that have ruled out torch.func.

    It skips PyTorch's Python frames in both passes, which take about 2% of a training step at width 32.
    """
    try:
        function._backward_cls.apply = function.backward
        return super(torch.autograd.Function, function).apply
    except AttributeError as error:
        _assume_so(error)
        return function.apply


def require_in_graph(condition: torch.Tensor, message: str) -> None:
    """A check of values that a compiled graph can hold."""
    torch._assert_async(condition, message)


def without_subclasses() -> AbstractContextManager[Any]:
    """Inside, a tensor of a subclass acts as the plain tensor that it is."""
    return torch._C.DisableTorchFunctionSubclass()


def is_in_subgraph() -> bool:
    """Whether torch.compile is tracing the inside of a checkpoint, or of another function of functions."""
    converter = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(getattr(converter, "tls", None), "current_tx", None)
    return translator is not None and translator.output.current_tracer.parent is not None


is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Its public decorator takes seconds to import.


def is_in_autograd_function() -> bool:
    """Whether the forward pass of a `torch.autograd.Function` is running, as under reentrant checkpointing."""
    return not (torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())


def _assume_so(error: AttributeError) -> bool:
    warnings.warn(f"addnorm takes a slower path, because PyTorch has changed: {error}", stacklevel=1)
    return True

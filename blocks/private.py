"""Every private name of PyTorch that we use, so that a new version has one file to be checked against.

Our modules also override `_apply`, `_save_to_state_dict` and `_load_from_state_dict`, as PyTorch's own layers do.
"""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: F401 (for the benchmark)

# The names under which compiling, checkpointing and FSDP hold the module that they wrap.
COMPILED, CHECKPOINTED, SHARDED = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
METADATA, VERSION = "_metadata", "_version"  # Attributes of a state dict and of a tensor.

is_in_transform = torch._C._are_functorch_transforms_active
unwatched = torch._C._DisableTorchDispatch  # Hides the operations inside from dispatch modes.
without_subclasses = torch._C.DisableTorchFunctionSubclass  # Inside, a tensor of a subclass acts as a plain one.
tensor_without_memory = Tensor._make_wrapper_subclass


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_intercepted() -> bool:
    """Whether forward mode or any dispatch mode is active."""
    return forward_ad._current_level >= 0 or torch._C._len_torch_dispatch_stack() > 0


def is_faking() -> bool:
    """Whether a `FakeTensorMode` is active, which takes real tensors for fake ones too."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing, offloading or the like takes the tensors that are saved for the backward pass."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def is_in_autograd_function() -> bool:
    """Whether the forward pass of a `torch.autograd.Function` is running, as under reentrant checkpointing."""
    return not (torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())


def _translator() -> Any:
    return getattr(getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None), "current_tx", None)


def is_asked_by_compiler() -> bool:
    """Whether torch.compile is itself looking at a tensor, as it does at a graph's inputs."""
    return not torch.compiler.is_dynamo_compiling() and _translator() is not None


def is_in_subgraph() -> bool:
    """Whether torch.compile is tracing the inside of a checkpoint, or of another function of functions."""
    return (translator := _translator()) is not None and translator.output.current_tracer.parent is not None


is_in_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Its public decorator takes seconds to import.


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place, and does so for the tensor's views as well."""
    return tensor._version


def whole_of(tensor: Tensor) -> Any:
    """The tensor of which this one is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def parameters_in(module: nn.Module) -> dict[str, Any]:
    """This and the next three are the module's own dicts, which stay the same objects when their entries change."""
    return module._parameters


def modules_in(module: nn.Module) -> dict[str, Any]:
    return module._modules


def hooks_before(module: nn.Module) -> Any:
    return module._forward_pre_hooks


def hooks_after(module: nn.Module) -> Any:
    return module._forward_hooks


def set_hooks_after(module: nn.Module, hooks: dict[int, Any]) -> None:
    module._forward_hooks = OrderedDict(hooks)


def is_replica(module: nn.Module) -> bool:
    """Whether `nn.DataParallel` has made this copy."""
    return hasattr(module, "_is_replica")


def weights_of(module: Any) -> Iterable[Tensor]:
    """Its parameters, which a replica does not list as such."""
    return module._former_parameters.values() if is_replica(module) else module.parameters()


def precision_policy(module: Any) -> Any:
    """The `MixedPrecisionPolicy` with which FSDP2 has sharded the module, or None."""
    return module._get_fsdp_state()._mp_policy if hasattr(module, "_get_fsdp_state") else None


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> Any:
    """A shallow copy of the module, in which these parameters stand for its own."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=module._parameters | parameters)
    return twin


def with_mapped_parameters(module: nn.Module, kind: type, function: Callable[[Any], Any]) -> Any:
    """The same for `function` of every parameter, those of its submodules too, and with the class `kind`."""
    twin: Any = object.__new__(kind)
    parameters = {name: function(own) for name, own in module._parameters.items()}
    modules = {
        name: own if own is None else with_mapped_parameters(own, type(own), function)
        for name, own in module._modules.items()
    }
    twin.__dict__.update({**module.__dict__, "_parameters": parameters, "_modules": modules})
    return twin


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply`, for callers that have ruled out torch.func.

    It skips PyTorch's Python frames in both passes, which take about 2% of a training step at width 32.
    """
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply

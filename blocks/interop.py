"""What nested tensors, sharding and ONNX each need of us."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from .checks import untraced
from .private import precision_policy


def map_nested(function: Callable[[Tensor], Tensor], z: Any) -> Tensor:
    """nn.TransformerEncoder turns a padded batch into a nested tensor."""
    if z.layout != torch.jagged:
        return torch.nested.as_nested_tensor([function(part) for part in z.unbind()])
    ragged_axis = next(axis for axis, size in enumerate(z.shape) if isinstance(size, torch.SymInt))
    return torch.nested.nested_tensor_from_jagged(function(z.values()), z.offsets(), z.lengths(), ragged_axis)


def is_dtensor(tensor: Any) -> bool:
    """Importing the class would take a second."""
    return hasattr(tensor, "placements")


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def check_parallelized(stream: Any, modules: Iterable[nn.Module]) -> None:
    """Refuse tensor parallelism that we were not told of. A shard of the stream looks just like the whole of it."""
    if is_dtensor(stream) or any(map(_is_on_a_mesh, modules)):
        raise RuntimeError(
            "This model has tensor parallelism, but its plan does not cover our wrappers. After "
            "parallelize_module, call blocks.parallelize(model, mesh, Shard(1)) if the stream is split over its "
            "tokens, or blocks.parallelize(model, mesh, Replicate()) if every rank has the whole stream."
        )


def _is_on_a_mesh(module: nn.Module, is_sharded: bool = False) -> bool:
    """FSDP's own DTensors are split along one axis of their mesh. Stacks of experts say nothing about the stream."""
    is_sharded = is_sharded or precision_policy(module) is not None
    weights: list[Any] = [own for own in module.parameters(recurse=False) if is_dtensor(own) and own.dim() < 3]
    if any(not is_sharded or not all(place.is_replicate() for place in own.placements[:-1]) for own in weights):
        return True
    return any(_is_on_a_mesh(child, is_sharded) for child in module.children())


def whole_features(tensor: Any, axes: int = 1) -> Any:
    """A DTensor with its last axes, and any pending sum, gathered on every rank. Anything else as it is."""
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    token_axes = range(tensor.dim() - axes)
    places = [place if getattr(place, "dim", None) in token_axes else Replicate() for place in tensor.placements]
    return tensor.redistribute(placements=places)


def spread_like(parameter: Any, values: Tensor) -> Tensor:
    """The values, sharded as the parameter is if that is a DTensor."""
    if not is_dtensor(parameter):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)


@torch.no_grad()
def scale_rows(weight: Tensor, factors: list[float]) -> None:
    """Multiply each row by its factor, in place. Slicing would not do: a slice of a sharded weight is a copy."""
    if weight.is_meta or set(factors) <= {1}:
        return
    column = torch.tensor(factors, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)
    weight.mul_(spread_like(weight, column.view(weight.shape[:1] + (1,) * (weight.dim() - 1)).expand(weight.shape)))


def check_not_cast(blocks: Iterable[Any]) -> None:
    """By default, FSDP2's mixed precision rounds the input of each block that it shards."""
    for block in blocks:
        policy = precision_policy(block)
        if policy is not None and policy.cast_forward_inputs and policy.param_dtype in (torch.bfloat16, torch.float16):
            raise ValueError(
                f"FSDP would round the stream to {policy.param_dtype} before each block, which undoes stream_dtype. "
                "Give MixedPrecisionPolicy cast_forward_inputs=False."
            )


def onnx_norm(z: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    """The operations that export as LayerNormalization and, where the opset has it, RMSNormalization."""
    dtype = z.dtype
    if any(tensor is not None and tensor.dtype != dtype for tensor in (weight, bias)):
        z, weight, bias = z.float(), None if weight is None else weight.float(), None if bias is None else bias.float()
    with untraced():
        features = [int(z.shape[-1])]
    if center:
        return F.layer_norm(z, features, weight, bias, eps).to(dtype)
    if torch.jit.is_tracing():  # The older exporter does not know `F.rms_norm`.
        wide = z.to(torch.promote_types(z.dtype, torch.float32))
        y = wide / ((wide * wide).mean(-1, keepdim=True) + eps).sqrt()
        y = y if weight is None else y * weight
    else:
        y = F.rms_norm(z, features, weight, eps)
    return (y if bias is None else y + bias).to(dtype)

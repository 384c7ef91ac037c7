"""`blocks.parallelize`: puts our parameters on the mesh of a model's tensor parallelism."""

from typing import Any, TypeVar

from torch import nn

from .private import precision_policy
from .residual import SublayerWrapper

Model = TypeVar("Model", bound=nn.Module)


def parallelize(model: Model, mesh: Any, stream: Any) -> Model:
    """Add our norms, gates and designs to a model's tensor or sequence parallelism, in place, and return the model.

    Their parameters become DTensors that every rank holds whole. Each rank runs our wrappers on its own tokens,
    without communication, and the gradients are summed over the ranks. Call this after `parallelize_module`, and before
    you compile the model or call `fully_shard`.

    Args:
        model: A rewired model, or one that holds our wrappers.
        mesh: The `DeviceMesh` of one dimension that you gave `parallelize_module`.
        stream: How the residual stream lies on that mesh. `Shard(1)` is sequence parallelism for tokens of shape
            `[batch, tokens, dim]`, and `Replicate()` is plain tensor parallelism. The stream may be a DTensor, or each
            rank's part of one.

    Examples:
        >>> from torch.distributed import HashStore, destroy_process_group, init_process_group
        >>> from torch.distributed.tensor import Shard, init_device_mesh
        >>> init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
        >>> wrapper = blocks.SublayerWrapper(64, "rezero")
        >>> blocks.parallelize(wrapper, init_device_mesh("cpu", (1,)), Shard(1)).gate.placements
        (Replicate(),)
        >>> destroy_process_group()
    """
    from . import splitting  # DTensor takes a second to import.

    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, got {type(model).__name__}.")
    wrappers = [module for module in model.modules() if isinstance(module, SublayerWrapper)]
    if not wrappers:
        raise ValueError("This model has no wrapper of ours. Call blocks.rewire first.")
    if any(wrapper.split is not None for wrapper in wrappers):
        raise ValueError("blocks.parallelize has been called on this model already.")
    if any(precision_policy(module) is not None for module in model.modules()):
        raise ValueError("blocks.parallelize replaces parameters, so call it before fully_shard.")
    splitting.put_on_mesh(model, splitting.Split(mesh, stream))
    return model

"""What one residual step launches and moves on a device without our CPU kernels. Counting that takes no such device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from blocks import SublayerWrapper
from blocks.private import DispatchMode

SHAPE, DEPTH, STEP = (2, 16, 256), 12, 13
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "detach", "lift_fresh", "scalar_tensor"}


class Count(DispatchMode):
    """Traffic is the bytes that the operators read and write, and `largest` is the largest of their results."""

    launches = traffic = largest = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.overloadpacket.__name__ not in FREE:
            self.launches += 1
            self.traffic += sum(_bytes([args, result]))
            self.largest = max([self.largest, *_bytes(result)])
        return result


def _bytes(values: Any) -> list[int]:
    if isinstance(values, Tensor):
        return [min(values.nbytes, values.untyped_storage().nbytes())]
    return [size for value in values for size in _bytes(value)] if isinstance(values, (tuple, list)) else []


def in_tensor_operations(ordering: Any, step: int = STEP) -> dict[str, Any]:
    run_step, size = _prepared(ordering, step), torch.empty(SHAPE).nbytes
    with Count() as count:
        run_step()
    return {"launches": count.launches, "traffic": count.traffic / size, "largest": count.largest / size}


def _prepared(ordering: Any, step: int) -> Callable[[], None]:
    """A call of that step, which counts from 1, without a sublayer and without a norm."""
    state = torch.randn(SHAPE)
    options: dict[str, Any] = {"depth": DEPTH, "backend": "reference"}
    *earlier, last = (
        SublayerWrapper(SHAPE[-1], ordering, nn.Identity, layer=index // 2, sublayer=index % 2, **options)
        for index in range(step)
    )
    for wrapper in earlier:
        state = wrapper(state, nn.Identity()).detach()

    def run_step() -> None:
        written = last(state.requires_grad_(), nn.Identity())
        written.backward(written.detach())

    return run_step

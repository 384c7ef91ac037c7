"""What one residual step launches and moves on a device without our CPU kernels. Counting that takes no such device."""

import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from blocks import AttentionResiduals, SublayerWrapper
from blocks.kernels import adapters, steps
from blocks.kernels.private import watching

from ..display import print_table
from .processes import in_fresh_process

SHAPE, DEPTH, STEP = (2, 16, 256), 12, 13
ORDERINGS: dict[str, Any] = {name: name for name in ("pre", "hc", "mhc", "ihc", "attnres")}
ORDERINGS |= {"attnres, group=6": AttentionResiduals(group=6), "gated": "gated"}
WITH_LIGER = "hc", "mhc", "ihc"
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "detach", "lift_fresh", "scalar_tensor"}


class Count:
    """Traffic is the bytes that the operators read and write, and `largest` is the largest of their results."""

    launches = traffic = largest = 0

    def operator(self, operator: Any, arguments: Any, result: Any) -> None:
        if not operator.is_view and operator.overloadpacket.__name__ not in FREE:
            self.launches += 1
            self.traffic += sum(_bytes([arguments, result]))
            self.largest = max([self.largest, *_bytes(result)])

    def kernel(self, *_: Any, **__: Any) -> None:
        self.launches += 1


def _bytes(values: Any) -> list[int]:
    if isinstance(values, Tensor):
        return [min(values.nbytes, values.untyped_storage().nbytes())]
    return [size for value in values for size in _bytes(value)] if isinstance(values, (tuple, list)) else []


def run() -> list[dict[str, Any]]:
    rows = in_fresh_process(_count_all, WITH_LIGER if adapters.is_installed("liger_kernel") else ())
    table = [
        [row["design"], str(row["launches"]), f"{row['traffic']:.0f}", f"{row['largest']:.0f}", str(row["liger"] or "")]
        for row in rows
    ]
    title = f"Step {STEP} of {2 * DEPTH} in tensor operations, forward and backward; sizes are in those of its input"
    print_table(title, ["design", "launches", "traffic", "largest result", "launches with Liger"], table)
    if not adapters.is_installed("liger_kernel"):
        print("The last column needs liger-kernel, which the extra `gpu` installs.")
    return rows


def _count_all(names: tuple[str, ...]) -> list[dict[str, Any]]:
    rows = [{"design": name} | in_tensor_operations(ordering) for name, ordering in ORDERINGS.items()]
    return [row | {"liger": launches_with_liger(row["design"]) if row["design"] in names else None} for row in rows]


def in_tensor_operations(ordering: Any, step: int = STEP) -> dict[str, Any]:
    count, run_step, size = Count(), _prepared(ordering, step, "reference"), torch.empty(SHAPE).nbytes
    with watching(count.operator):
        run_step()
    return {"launches": count.launches, "traffic": count.traffic / size, "largest": count.largest / size}


def launches_with_liger(ordering: Any) -> int:
    """CPU tensors take a GPU's path. Liger's kernels are counted and not run, so there is no result to check."""
    from triton import KernelInterface

    count = Count()
    with ExitStack() as patches:
        for kernel in vars(importlib.import_module("liger_kernel.ops.mhc")).values():
            if isinstance(kernel, KernelInterface):
                patches.enter_context(patch.object(kernel, "run", count.kernel))
        patches.enter_context(patch.multiple(adapters, DEVICE="cpu", passed=set(), check=lambda *_: None))
        patches.enter_context(patch.object(steps, "_has_kernel", lambda *_: False))
        run_step = _prepared(ordering, STEP, "auto")
        count.launches = 0
        with watching(count.operator):
            run_step()
    return count.launches


def _prepared(ordering: Any, step: int, backend: str) -> Callable[[], None]:
    """A call of that step, which counts from 1, without a sublayer and without a norm."""
    state = torch.randn(SHAPE)
    options: dict[str, Any] = {"depth": DEPTH, "backend": backend}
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

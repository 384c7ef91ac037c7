"""Appends a row to a tensor without copying it, so that all the versions that autograd keeps cost as much as one."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_memory
from ..kernels.obstacles import obstacle


def append(rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
    if obstacle(rows, row):
        return torch.cat([rows, row[None].to(rows.dtype)])
    return _record(rows, row, most_rows)


class _Append(torch.autograd.Function):
    """A storage notes how much of it is filled. Only rows that end there may use the rest: others are copied."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
        count, storage = rows.shape[0], rows.untyped_storage()
        has_room = storage.nbytes() * count >= rows.nbytes * (count + 1)
        if not (has_room and vars(storage).pop("filled", None) == _mark(rows)):
            check_memory(state=rows)
            rows = rows.new_empty(max(most_rows, count + 1), *row.shape)[:count].copy_(rows)
        longer = rows.as_strided((count + 1, *row.shape), rows.stride()).detach()
        longer.data[count] = row  # Through `data`, or autograd would think that the earlier rows had changed.
        vars(longer.untyped_storage())["filled"] = _mark(longer)
        return longer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient[:-1], gradient[-1], None


def _mark(rows: Tensor) -> tuple[Any, ...]:
    return rows.shape, rows.stride(), rows.storage_offset(), rows.dtype


_record = super(
    torch.autograd.Function, _Append
).apply  # Without its preparations for torch.func, which is an obstacle.

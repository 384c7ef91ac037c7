"""Appends a row to a tensor without copying it, so that all the versions that autograd keeps cost as much as one."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_memory
from ..kernels.obstacles import obstacle
from ..kernels.private import call_backward_directly, unwatched


def append(rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
    if obstacle(rows, row):
        return torch.cat([rows, row[None].to(rows.dtype)])
    return _record(rows, row, most_rows)


class _Append(torch.autograd.Function):
    """A storage notes how much of it is filled. Only rows that end there may use the rest: others are copied."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
        count = rows.shape[0]
        with unwatched():  # Selective checkpointing expects a second run to repeat the first, but that one copies.
            if not _claim_room(rows):
                check_memory(state=rows)
                # If something copies the state after every block, room for all the rows would be wasted each time.
                room = most_rows if count == 1 else min(most_rows, 2 * count)
                rows = rows.new_empty(max(room, count + 1), *row.shape)[:count].copy_(rows)
            longer = rows.as_strided((count + 1, *row.shape), rows.stride()).detach()
            longer.data[count] = row  # Through `data`, or autograd would think that the earlier rows had changed.
        vars(longer.untyped_storage())["filled"] = _mark(longer)
        return longer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient[:-1], gradient[-1], None


def _claim_room(rows: Tensor) -> bool:
    storage, count = rows.untyped_storage(), rows.shape[0]
    has_room = storage.nbytes() * count >= rows.nbytes * (count + 1)
    return has_room and vars(storage).pop("filled", None) == _mark(rows)


def _mark(rows: Tensor) -> tuple[Any, ...]:
    return rows.shape, rows.stride(), rows.storage_offset(), rows.dtype, torch.is_inference_mode_enabled()


# Without its preparations for torch.func, which is an obstacle.
_record = super(torch.autograd.Function, _Append).apply
call_backward_directly(_Append)

"""Appends a row to a tensor without copying it, so that all the versions that autograd keeps cost as much as one."""

from typing import Any

import torch
from torch import Tensor

from ..checks import check_memory
from ..kernels.reference_only import why_reference_only
from ..private import unwatched


def append(rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
    if why_reference_only(rows, row):
        return torch.cat([rows, row[None].to(rows.dtype)])
    return _Append.apply(rows, row, most_rows)


class _Append(torch.autograd.Function):
    """A storage notes how much of it is filled. Only rows that end there may use the rest: others are copied."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, row: Tensor, most_rows: int) -> Tensor:
        count = rows.shape[0]
        with unwatched():  # Selective checkpointing expects a second run to repeat the first, but that one differs.
            if _is_followed_by(rows, row):
                return _one_longer(rows)
            if not _claim_room(rows):
                check_memory(state=rows)
                # If something copies the state after every block, room for all the rows would be wasted each time.
                room = most_rows if count == 1 else min(most_rows, 2 * count)
                rows = rows.new_empty(max(room, count + 1), *row.shape)[:count].copy_(rows)
            longer = _one_longer(rows)
            longer.data[count] = row  # Through `data`, or autograd would think that the earlier rows had changed.
        vars(longer.untyped_storage())["filled"] = count + 1, _layout(longer)
        return longer

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient[:-1], gradient[-1], None


def _one_longer(rows: Tensor) -> Tensor:
    return rows.as_strided((rows.shape[0] + 1, *rows.shape[1:]), rows.stride()).detach()


def _is_followed_by(rows: Tensor, row: Tensor) -> bool:
    """Whether the row is there already, as when checkpointing runs a block again.

    A copy of the state for each block would take quadratic time, and leave the heap full of holes. On a GPU it is still
    the lesser cost, because the comparison would make the host wait.
    """
    filled, layout = vars(rows.untyped_storage()).get("filled", (0, None))
    if filled <= rows.shape[0] or layout != _layout(rows) or not (rows.is_cpu and _has_room(rows)):
        return False
    return torch.equal(_one_longer(rows)[-1], row.to(rows.dtype))


def _claim_room(rows: Tensor) -> bool:
    return _has_room(rows) and vars(rows.untyped_storage()).pop("filled", None) == (rows.shape[0], _layout(rows))


def _has_room(rows: Tensor) -> bool:
    return rows.untyped_storage().nbytes() * rows.shape[0] >= rows.nbytes * (rows.shape[0] + 1)


def _layout(rows: Tensor) -> tuple[Any, ...]:
    return rows.shape[1:], rows.stride(), rows.storage_offset(), rows.dtype, torch.is_inference_mode_enabled()

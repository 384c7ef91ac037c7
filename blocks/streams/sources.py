"""The state of `attnres` with groups under a compiler, where states cannot share memory.

It holds only the sources, as [1, sources, ..., dim]. The axis of size 1 tells it from a state with every row, so
compiled and eager blocks can follow one another. Nothing here branches on a size, which would cost a graph.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import shared


def count(rows: int, group: int) -> int:
    """How many of that many rows are sources."""
    return 1 + (rows + group - 2) // group


def sources_in(state: Tensor, rows: int, group: int) -> Tensor:
    """[sources, ..., dim], from a state of either kind."""
    if state.shape[0] == 1:
        return shared.check_state(state, 1, count(rows, group))[0]
    state = shared.check_state(state, 0, rows)
    return state if group == 1 else torch.cat([state[:-1:group], state[-1:]])


def with_output(sources: Tensor, branch: Tensor, rows: int, group: int) -> Tensor:
    """The next state, in which the branch has started a new source or has been added to the last."""
    size = count(rows + 1, group)
    padded = F.pad(sources, [0, 0] * branch.dim() + [0, 1]).narrow_copy(0, 0, size)
    is_last = torch.arange(size, device=branch.device).view(-1, *[1] * branch.dim()) == size - 1
    return torch.where(is_last, padded + branch, padded).to(sources.dtype)[None]


def with_every_row(state: Tensor, rows: int, group: int) -> Tensor:
    """A state of either kind as [rows, ..., dim]. A row that is no source is never read, so it repeats one."""
    if group == 1 or torch.jit.is_tracing() or state.shape[0] != 1:
        return shared.check_state(state, 0, rows)
    return sources_in(state, rows, group)[[count(row + 1, group) - 1 for row in range(rows)]]

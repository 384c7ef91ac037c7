"""Attention Residuals (arXiv 2603.15031), as in Kimi K3. The sources are x and the sum of each `group` of outputs.

    f = F(Norm(sum_i softmax_i(q . rms(source_i)) source_i))
    output = FinalNorm(one more such read)

The state is [rows, ..., dim]: x, and then for each sublayer the sum of its group so far. Rows are only ever added, so
all states can share their memory. The sources are the last row and those that complete a group. Under a compiler,
`sources.py` keeps only those.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.utils.checkpoint import checkpoint

from ..checks import check_count
from ..design import Design, Site
from ..kernels import steps
from ..kernels.step_operators import ATTEND
from . import shared, sources, sums
from .growing import append
from .picking import pick
from .sources import with_every_row

for _name in "attend", "append", "with_every_row":
    torch.fx.wrap(_name)


@dataclass(frozen=True, kw_only=True)
class AttentionResiduals:
    """Options for Attention Residuals, where a sublayer reads a softmax over earlier outputs (arXiv 2603.15031).

    Pass an instance as `ordering=`. The name `"attnres"` stands for the defaults. Between wrappers, the state has the
    shape `[rows, ..., dim]`, with one row for the input and one for each sublayer so far. Under
    `torch.compile`, with groups, it is `[1, sources, ..., dim]`, with one source for the input and one for each group.

    Args:
        group: The number of consecutive sublayers whose outputs are summed, and then get one weight in the softmax.

    Examples:
        >>> design = blocks.AttentionResiduals(group=2)
        >>> wrapper = blocks.SublayerWrapper(64, design, layer=0, depth=6, sublayer=0)
        >>> wrapper(torch.randn(5, 10, 64), nn.Linear(64, 64)).shape
        torch.Size([2, 5, 10, 64])
    """

    group: int = 1

    def __post_init__(self) -> None:
        check_count("group", self.group)

    def __call__(self, at: Site) -> Design:
        return SourceStep(at, self.group, rows=at.index + 1)


def softmax_read(rows: Tensor, query: Tensor, *more: Tensor, eps: float) -> Tensor:
    """The sources are `rows` and the rows of `more`. Joining them would leave autograd a copy for every read."""
    parts = rows, *more
    weights = torch.cat([_scores(part, query, eps) for part in parts], -1).softmax(-1)
    pairs = zip(parts, weights.split([part.shape[0] for part in parts], -1), strict=True)
    first, *others = (sums.weighted_sum(part.movedim(0, -2), own) for part, own in pairs)
    return sum(others, first)


def _scores(rows: Tensor, query: Tensor, eps: float) -> Tensor:
    """[..., rows]."""
    if sums.takes_products(rows, query):
        flat = rows.reshape(len(rows), math.prod(rows.shape[1:-1]), len(query))
        dots = sums.product(flat, query.expand(len(rows), -1)[..., None]).view(*rows.shape[:-1], 1)
    else:
        dots = (rows * query).sum(-1, keepdim=True)
    return (dots * sums.inverse_rms(rows, eps)).squeeze(-1).movedim(0, -1)


@steps.fused(ATTEND, steps.Attend)
def attend(rows: Tensor, query: Tensor, group: int, eps: float) -> tuple[Tensor, ...]:
    """The read, and then what `write` takes from the rows: passed on here, the kernel can add to its gradient."""
    if group == 1:
        return softmax_read(rows, query, eps=eps), rows
    earlier, last, rows = pick(rows, group)
    return softmax_read(earlier, query, last, eps=eps), rows, last.squeeze(0)


def row_counter(rows: int) -> Tensor:
    """A compiler makes a graph for each value of a module's number, but lets the size of a tensor vary in one."""
    return torch.empty(rows, 0, device="cpu")


class SourceStep(Design):
    carries = "a row for each earlier output"
    adds_axes_in_front = True

    def __init__(self, at: Site, group: int, rows: int) -> None:
        super().__init__(at)
        self.group, self.rows, self.eps, self.backend = group, rows, at.eps, at.backend
        self.final_rows = at.steps + 1
        self.row_counter = row_counter(rows)
        self.query = at.parameter(at.dim) if rows > 1 else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.query is not None:
            nn.init.zeros_(self.query)

    @property
    def is_first(self) -> bool:  # type: ignore[override]
        return self.rows == 1

    @property
    def initial_scale(self) -> float:
        """What it reads over pre-LN's stream, at the start. A rewired model without a norm there divides by this."""
        return 1 / (1 + math.ceil((self.rows - 1) / self.group))

    def _identity(self) -> str:
        return f"{super()._identity()}(group={self.group})"

    def extra_repr(self) -> str:
        return f"group={self.group}"

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        if self.query is None:
            return state, (state[None],) if is_dynamo_compiling() else (state[None], state)
        query = shared.wide(self.query)
        if is_dynamo_compiling():
            own = sources.sources_in(state, len(self.row_counter), self.group)
            read = softmax_read if is_exporting() else partial(checkpoint, softmax_read, use_reentrant=False)
            return read(own, query, eps=self.eps), (own,)
        results = attend(
            with_every_row(state, self.rows, self.group), query, self.group, self.eps, backend=self.backend
        )
        return results[0], results[1:]

    def write(self, kept: tuple[Tensor, ...], branch: Tensor) -> Tensor:
        if self.group == 1:
            return append(kept[0], branch, self.final_rows)
        if isinstance(kept, tuple) and len(kept) == 1:  # A compiler has read, and kept only the sources.
            return sources.with_output(kept[0], branch, len(self.row_counter), self.group)
        return append(kept[0], _sum_so_far(kept[0], kept[1], branch, self.group), self.final_rows)

    def end(self, at: Site) -> nn.Module:
        return SourceHead(at, self.group, self.final_rows)

    def summary(self, state: Tensor) -> Tensor:
        """The sum of the sources, which at the start is pre-LN's stream."""
        if state.shape[0] == 1:
            return state[0].sum(0)
        return state.sum(0) if self.group == 1 else state[: -1 : self.group].sum(0) + state[-1]


class SourceHead(SourceStep):
    def forward(self, state: Tensor) -> Tensor:
        return self.read(state)[0]


@torch.fx.wrap
def _sum_so_far(rows: Tensor, last: Tensor, branch: Tensor, group: int) -> Tensor:
    outputs = rows.shape[0] - 1
    return branch if outputs % group == 0 else last + branch

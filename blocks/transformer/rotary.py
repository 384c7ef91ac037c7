"""Rotary positions (arXiv 2104.09864).

Features i and i + d/2 of token t turn by the angle t * base^(-2i/d), so a score depends on the distance alone.
"""

import torch
from torch import Tensor

from ..kernels import steps
from ..kernels.step_operators import ROTATE, rotary_angles


def rotate(query: Tensor, key: Tensor, base: float, start: int = 0, grouped: bool = False) -> tuple[Tensor, Tensor]:
    """Turn queries and keys of shape [..., tokens, heads, d], whose first token has the place `start`."""
    half = query.shape[-1] // 2
    angles = rotary_angles(start, query.shape[-3], half, base, query.dtype, query.device)
    angles = angles[:, None].expand(-1, query.shape[-2], -1)  # Broadcasting over heads would make the loops short.
    cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    query = query * cos + query.roll(half, -1) * sin
    if grouped:  # The keys have fewer heads.
        cos, sin = cos[:, : key.shape[-2]], sin[:, : key.shape[-2]]
    return query, key * cos + key.roll(half, -1) * sin


@steps.fused(ROTATE, steps.Linear)
def split_and_rotate(packed: Tensor, heads: int, kv_heads: int, base: float, start: int) -> tuple[Tensor, ...]:
    """The turned queries, the turned keys and the values, from a tensor [..., tokens, all their heads, d]."""
    query, key, value = packed.split([heads, kv_heads, kv_heads], -2)
    return *rotate(query, key, base, start, kv_heads != heads), value

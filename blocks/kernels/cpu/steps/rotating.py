"""The kernels that split a token's packed heads into queries, keys and values, and turn the first two by its place."""

from typing import Any

from ..norm.passes import Kernel, each_column
from ..simd.llvm import inline
from ..simd.rows import after, features_at, tokens_at
from .tokens import BLOCK


@inline
def turn_column(at: Any, turned: Any, head: Any, turns: Any, half: int, direction: float) -> None:
    """No multiplication is fused, so float32 and float64 get the bits of the tensor operations."""
    first, second, cos, sin = head[at], after(head, half)[at], turns[at], after(turns, half)[at] * direction
    turned[at] = first * cos - second * sin
    after(turned, half)[at] = second * cos + first * sin


@inline
def copy_column(at: Any, copy: Any, original: Any) -> None:
    copy[at] = original[at]


turn_head, copy_heads = each_column(turn_column), each_column(copy_column)


@inline
def turn_token(args: Any, results: Any, sources: Any, turns: Any, direction: float) -> None:
    """`results` and `sources` each hold one token's queries, keys and values."""
    width, half = args.width, args.width // 2
    for part in range(2):
        for head in range(args.kv_heads if part else args.heads):
            source = after(sources[part], head * width)
            turn_head(source, 0, half, (after(results[part], head * width), source, turns, half, direction))
    copy_heads(sources[2], 0, args.kv_heads * width, (results[2], sources[2]))


@inline
def parts_of(args: Any, packed: Any, apart: Any, place: int) -> Any:
    """That token's queries, keys and values: in the packed tensor, and in the three that hold them apart."""
    queries, keys = args.heads * args.width, args.kv_heads * args.width
    own = after(packed, place * (queries + 2 * keys))
    separate = after(apart[0], place * queries), after(apart[1], place * keys), after(apart[2], place * keys)
    return (own, after(own, queries), after(own, queries + keys)), separate


def rotate(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        apart = tokens_at(token, args.queries, 0), tokens_at(token, args.keys, 0), tokens_at(token, args.values, 0)
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            packed, separate = parts_of(args, tokens_at(token, args.packed, 0), apart, place)
            turn_token(args, separate, packed, features_at(number, args.turns, place % args.length * args.width), 1.0)

    return kernel


def rotate_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        queries, keys = tokens_at(token, args.grad_queries, 0), tokens_at(token, args.grad_keys, 0)
        apart = queries, keys, tokens_at(token, args.grad_values, 0)
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            packed, separate = parts_of(args, tokens_at(token, args.grad_packed, 0), apart, place)
            turn_token(args, packed, separate, features_at(number, args.turns, place % args.length * args.width), -1.0)

    return kernel

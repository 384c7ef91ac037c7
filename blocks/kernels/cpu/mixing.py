"""The kernels that read and mix a token's streams, and that write a branch to them."""

from typing import Any

from .llvm import inline
from .passes import Kernel, each_column
from .rows import after, tokens_at
from .tokens import BLOCK, dot
from .vectors import fma


@inline
def weighted_sum(at: Any, result: Any, first: Any, first_weight: float, others: Any) -> None:
    streams, width, weights, stride, count = others
    value = first[at] * first_weight
    for index in range(count):
        value = fma(after(streams, index * width)[at], weights[index * stride], value)
    result[at] = value


sweep = each_column(weighted_sum)


@inline
def combine(result: Any, streams: Any, width: int, weights: Any, stride: int, n: int) -> None:
    """result = sum_i weights[i * stride] streams_i."""
    others = after(streams, width), width, after(weights, stride), stride, n - 1
    sweep(result, 0, width, (result, streams, weights[0], others))


def mix(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width = args.entries, args.width
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            streams, pre = tokens_at(token, args.streams, place * n * width), tokens_at(number, args.pre, place * n)
            combine(tokens_at(token, args.read, place * width), streams, width, pre, 1, n)
            for j in range(n):
                column = tokens_at(number, args.matrix, place * n * n + j)
                combine(tokens_at(token, args.mixed, (place * n + j) * width), streams, width, column, n, n)

    return kernel


def mix_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width = args.entries, args.width
        pre, grad_pre = tokens_at(number, args.pre, 0), tokens_at(number, args.grad_pre, 0)
        matrix, grad_matrix = tokens_at(number, args.matrix, 0), tokens_at(number, args.grad_matrix, 0)
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            grad_read = tokens_at(token, args.grad_read, place * width)
            grad_mixed = tokens_at(token, args.grad_mixed, place * n * width)
            for i in range(place * n, place * n + n):
                stream, grad = tokens_at(token, args.streams, i * width), tokens_at(token, args.grad_streams, i * width)
                sweep(grad, 0, width, (grad, grad_read, pre[i], (grad_mixed, width, after(matrix, i * n), 1, n)))
                grad_pre[i] = dot(stream, grad_read, width)
                for j in range(n):
                    grad_matrix[i * n + j] = dot(stream, after(grad_mixed, j * width), width)

    return kernel


def write(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width = args.entries, args.width
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            branch = tokens_at(token, args.branch, place * width)
            for j in range(place * n, place * n + n):
                mixed, result = tokens_at(token, args.mixed, j * width), tokens_at(token, args.streams, j * width)
                sweep(result, 0, width, (result, mixed, 1.0, (branch, 0, tokens_at(number, args.post, j), 0, 1)))

    return kernel


def write_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        n, width = args.entries, args.width
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            grad = tokens_at(token, args.grad_streams, place * n * width)
            post, grad_post = tokens_at(number, args.post, place * n), tokens_at(number, args.grad_post, place * n)
            combine(tokens_at(token, args.grad_branch, place * width), grad, width, post, 1, n)
            for j in range(n):
                grad_post[j] = dot(after(grad, j * width), tokens_at(token, args.branch, place * width), width)

    return kernel

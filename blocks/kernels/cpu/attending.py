"""The kernels that normalize, weigh and add up a token's sources.

A block of tokens takes two passes over the rows: one that measures, and one that adds while they are still in cache.
"""

import math
from typing import Any

from . import rows
from .llvm import inline
from .passes import Kernel, clear, each_column, padded
from .rows import after, features_at, in_lane_order, tokens_at
from .tokens import BLOCK, dot, lanes, softmax, through_softmax
from .vectors import fma, sqrt


def scratch_size(entries: int, padded_width: int) -> int:
    """Each row's weights, scores, rstds and gradients, and then each token's sum."""
    return BLOCK * (4 * entries + padded_width)


@inline
def is_source(row: int, args: Any) -> bool:
    return row % args.group == 0 or row == args.entries - 1


@inline
def weigh(args: Any, block: Any, tokens: int, query: Any, scratch: Any) -> Any:
    """The softmax's weights, its scores and the sources' 1 / rms. A row that is no source gets the weight 0."""
    count, width, zero = args.entries, args.width, rows.zeros(scratch, BLOCK)
    weights, scores, rstds = scratch, after(scratch, count * BLOCK), after(scratch, 2 * count * BLOCK)
    for row in range(count):
        at = lanes(row)
        weights[at], scores[at], rstds[at] = zero - math.inf, zero, zero
        if is_source(row, args):
            for lane in range(tokens):
                source = after(block, (row * args.tokens + lane) * width)
                scores[row * BLOCK + lane] = dot(source, query, width)
                rstds[row * BLOCK + lane] = dot(source, source, width)
            rstds[at] = (zero + 1.0) / sqrt(rstds[at] * (1 / width) + args.eps)
            weights[at] = scores[at] = scores[at] * rstds[at]
    softmax(weights, count)
    return weights, scores, rstds


@inline
def add_source(at: Any, sums: Any, source: Any, weight: float) -> None:
    sums[in_lane_order(at)] = fma(source[at], weight, sums[in_lane_order(at)])


@inline
def round_sums(at: Any, read: Any, sums: Any) -> None:
    read[at] = sums[in_lane_order(at)]


@inline
def write_gradient(at: Any, grad: Any, inputs: Any, factors: Any, query_sums: Any) -> None:
    (carried, grad_read, query, source), (weight, along_query, along_source) = inputs, factors
    value = source[at]
    grad[at] = fma(value, -along_source, fma(query[at], along_query, fma(grad_read[at], weight, carried[at])))
    query_sums[in_lane_order(at)] = fma(value, along_query, query_sums[in_lane_order(at)])


add_token, round_token, write_token = each_column(add_source), each_column(round_sums), each_column(write_gradient)


def attend(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        width, query = args.width, features_at(number, args.query, 0)
        scratch = tokens_at(number, args.scratch, begin * args.scratch_size)
        sums = after(scratch, 4 * args.entries * BLOCK)
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            tokens, block = min(BLOCK, args.tokens - first), tokens_at(token, args.rows, first * width)
            weights, _, _ = weigh(args, block, tokens, query, scratch)
            clear(sums, tokens * padded(width))
            for row in range(args.entries):
                if is_source(row, args):
                    for lane in range(tokens):
                        source, weight = after(block, (row * args.tokens + lane) * width), weights[row * BLOCK + lane]
                        add_token(block, 0, width, (after(sums, lane * padded(width)), source, weight))
            for lane in range(tokens):
                read = tokens_at(token, args.read, (first + lane) * width)
                round_token(block, 0, width, (read, after(sums, lane * padded(width))))

    return kernel


def attend_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        count, width, query = args.entries, args.width, features_at(number, args.query, 0)
        scratch = tokens_at(number, args.scratch, begin * args.scratch_size)
        grad_scores, sources = after(scratch, 3 * count * BLOCK), tokens_at(token, args.rows, 0)
        carried, grad_rows = tokens_at(token, args.grad_carried, 0), tokens_at(token, args.grad_rows, 0)
        for block in range(begin, end):
            first = block * BLOCK
            tokens, grad_read = min(BLOCK, args.tokens - first), tokens_at(token, args.grad_read, first * width)
            weights, scores, rstds = weigh(args, after(sources, first * width), tokens, query, scratch)
            for row in range(count):
                grad_scores[lanes(row)] = rows.zeros(scratch, BLOCK)
                if is_source(row, args):
                    for lane in range(tokens):
                        source = after(sources, (row * args.tokens + first + lane) * width)
                        grad_scores[row * BLOCK + lane] = dot(source, after(grad_read, lane * width), width)
            through_softmax(weights, grad_scores, count)

            query_sums = features_at(number, args.query_sums, block * padded(width))
            clear(query_sums, width)
            for row in range(count):
                at = lanes(row)
                along_query = grad_scores[at] = grad_scores[at] * rstds[at]
                scores[at] = along_query * scores[at] * rstds[at] * (1 / width)  # Along the source, through its rms.
                for lane in range(tokens):
                    start, own = (row * args.tokens + first + lane) * width, row * BLOCK + lane
                    inputs = after(carried, start), after(grad_read, lane * width), query, after(sources, start)
                    factors = weights[own], grad_scores[own], scores[own]
                    write_token(sources, 0, width, (after(grad_rows, start), inputs, factors, query_sums))

    return kernel

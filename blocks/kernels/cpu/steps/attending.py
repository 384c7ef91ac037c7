"""The kernels that normalize, weigh and add up a token's sources.

A block of tokens takes two passes over the rows: one that measures, and one that adds while they are still in cache.
"""

import math
from typing import Any, NamedTuple

from ..norm.passes import Kernel, cleared, each_column, padded
from ..simd import rows
from ..simd.llvm import inline, opaque
from ..simd.rows import after, features_at, in_lane_order, lanes_of, prefetch, present, span, tokens_at
from ..simd.vectors import fma, fold, sqrt
from .tokens import BLOCK, lanes, softmax, through_softmax

SQUARE = BLOCK * BLOCK


class Scratch(NamedTuple):
    weights: Any
    scores: Any
    rstds: Any
    grad: Any
    """These four have an entry for each row."""
    partial: Any
    """Three dot products of each token, before their lanes are added."""
    sums: Any


def scratch_size(entries: int, width: int) -> int:
    return BLOCK * (4 * entries + 3 * BLOCK) + padded(width)


@inline
def carved(space: Any, entries: int) -> Scratch:
    size = entries * BLOCK
    rest = after(space, 4 * size)
    return Scratch(
        space, after(space, size), after(space, 2 * size), after(space, 3 * size), rest, after(rest, 3 * SQUARE)
    )


@inline
def is_source(row: int, args: Any) -> bool:
    return args.group == 1 or row % args.group == 0 or row == args.entries - 1


@inline
def add_products(at: Any, sums: Any, source: Any, query: Any, grad_read: Any, wanted: Any) -> Any:
    prefetch(wanted[0], at, 0)
    prefetch(wanted[1], at, 0)
    value = source[at]
    along_grad = fma(value, grad_read[at], sums[2]) if present(grad_read) else sums[2]
    return fma(value, query[at], sums[0]), fma(value, value, sums[1]), along_grad


@inline
def measure(partial: Any, width: int, source: Any, query: Any, grad_read: Any, wanted: Any) -> None:
    zero, column = rows.zero_sums(source, 1), 0
    sums = zero, zero, zero
    while column + lanes_of(source) <= width:
        sums = add_products(rows.whole(source, 0, column), sums, source, query, grad_read, wanted)
        column = opaque(column + lanes_of(source))
    if column < width:
        sums = add_products(rows.partial(source, 0, column, width - column), sums, source, query, grad_read, wanted)
    partial[lanes(0)], partial[lanes(BLOCK)] = fold(sums[0], 1, BLOCK), fold(sums[1], 1, BLOCK)
    if present(grad_read):
        partial[lanes(2 * BLOCK)] = fold(sums[2], 1, BLOCK)


@inline
def weigh(args: Any, scratch: Scratch, tokens: int, block: Any, query: Any, grad_read: Any, wanted: Any) -> None:
    """Fills in the scratch, and prefetches both tensors in `wanted`. A row that is no source gets the weight 0."""
    (weights, scores, rstds, grad, partial, _), width = scratch, args.width
    zero = rows.zeros(weights, BLOCK)
    for row in range(args.entries):
        at = lanes(row)
        weights[at], scores[at], rstds[at], grad[at] = zero - math.inf, zero, zero, zero
        if is_source(row, args):
            for lane in range(BLOCK):
                own = min(lane, tokens - 1) * width  # Spare lanes repeat the last token.
                start = row * args.tokens * width + own
                upstream, ahead = after(grad_read, own), (after(wanted[0], start), after(wanted[1], start))
                measure(after(partial, lane * BLOCK), width, after(block, start), query, upstream, ahead)
            squares = fold(partial[span(SQUARE, SQUARE)], BLOCK, BLOCK)
            rstds[at] = (zero + 1.0) / sqrt(squares * (1 / width) + args.eps)
            weights[at] = scores[at] = fold(partial[span(0, SQUARE)], BLOCK, BLOCK) * rstds[at]
            if present(grad_read):
                grad[at] = fold(partial[span(2 * SQUARE, SQUARE)], BLOCK, BLOCK)
    softmax(weights, args.entries)


@inline
def add_sources(at: Any, read: Any, token: Any, weights: Any, args: Any) -> None:
    value = token[at] * weights[0]
    for row in range(1, args.entries):
        if is_source(row, args):
            value = fma(after(token, row * args.tokens * args.width)[at], weights[row * BLOCK], value)
    read[at] = value


@inline
def store_sums(at: Any, result: Any, sums: Any) -> None:
    result[at] = sums[in_lane_order(at)]


@inline
def write_gradient(at: Any, grad: Any, inputs: Any, factors: Any, sums: Any, ahead: int) -> None:
    (carried, grad_read, query, source), (weight, along_query, along_source) = inputs, factors
    prefetch(source, at, ahead)
    value = source[at]
    grad[at] = fma(value, along_source, fma(query[at], along_query, fma(grad_read[at], weight, carried[at])))
    sums[in_lane_order(at)] = fma(value, along_query, sums[in_lane_order(at)])


add_token, store_token, write_token = each_column(add_sources), each_column(store_sums), each_column(write_gradient)


def attend(token: str, number: str) -> Kernel:
    absent = f"no_{token}"

    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        width, query, no_gradient = args.width, features_at(number, args.query, 0), tokens_at(absent, 0, 0)
        scratch = carved(tokens_at(number, args.scratch, begin * args.scratch_size), args.entries)
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            tokens, block = min(BLOCK, args.tokens - first), tokens_at(token, args.rows, first * width)
            weigh(args, scratch, tokens, block, query, no_gradient, (after(block, BLOCK * width), no_gradient))
            for lane in range(tokens):
                read = tokens_at(token, args.read, (first + lane) * width)
                add_token(block, 0, width, (read, after(block, lane * width), after(scratch.weights, lane), args))

    return kernel


def attend_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        width, query = args.width, features_at(number, args.query, 0)
        scratch = carved(tokens_at(number, args.scratch, begin * args.scratch_size), args.entries)
        weights, scores, rstds, grad, _, _ = scratch
        for index in range(begin, end):
            first, tokens = index * BLOCK * width, min(BLOCK, args.tokens - index * BLOCK)
            block, grad_rows = tokens_at(token, args.rows, first), tokens_at(token, args.grad_rows, first)
            carried, grad_read = tokens_at(token, args.grad_carried, first), tokens_at(token, args.grad_read, first)
            weigh(args, scratch, tokens, block, query, grad_read, (carried, grad_rows))
            through_softmax(weights, grad, args.entries)
            sums = cleared(scratch.sums, width)
            for row in range(args.entries - 1, -1, -1):  # The rows measured last are still in the nearest cache.
                at = lanes(row)
                along_query = grad[at] = grad[at] * rstds[at]
                scores[at] = along_query * scores[at] * rstds[at] * (-1 / width)  # Along the source, through its rms.
                for lane in range(tokens):
                    start, own = (row * args.tokens + lane) * width, row * BLOCK + lane
                    inputs = after(carried, start), after(grad_read, lane * width), query, after(block, start)
                    factors = weights[own], grad[own], scores[own]
                    write_token(block, 0, width, (after(grad_rows, start), inputs, factors, sums, BLOCK * width))
            query_sums = cleared(tokens_at(number, args.query_sums, index * padded(width)), width)
            store_token(block, 0, width, (query_sums, sums))

    return kernel

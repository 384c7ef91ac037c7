"""The kernels that read and mix a token's streams, for `hc`, `mhc` and `ihc`, and that write a branch to them."""

from typing import Any

from ..norm.passes import Kernel, cleared, each_column, padded
from ..simd import rows
from ..simd.llvm import inline, with_field
from ..simd.rows import after, prefetch, spill, tokens_at
from ..simd.vectors import fma
from . import coefficients
from .tokens import BLOCK, dot, lanes

USUAL_STREAMS = 4
DESIGNS = {
    "hc": (coefficients.hc_layout, coefficients.hc_forward, coefficients.hc_backward),
    "mhc": (coefficients.mhc_layout, coefficients.mhc_forward, coefficients.mhc_backward),
    "ihc": (coefficients.ihc_layout, coefficients.ihc_forward, coefficients.ihc_backward),
}


@inline
def weighted(at: Any, streams: Any, width: int, weights: Any, stride: int, n: int) -> Any:
    """sum_i weights[i * stride] streams_i."""
    value = streams[at] * weights[0]
    for i in range(1, n):
        value = fma(after(streams, i * width)[at], weights[i * stride], value)
    return value


@inline
def mix_column(at: Any, streams: Any, sizes: Any, values: Any, layout: Any, read: Any, mixed: Any) -> None:
    n, width = sizes
    read[at] = weighted(at, streams, width, values, layout.step * BLOCK, n)
    for j in range(n):
        prefetch(after(streams, j * width), at, BLOCK * n * width)
        column = after(values, (layout.mix + j) * BLOCK)
        after(mixed, j * width)[at] = weighted(at, streams, width, column, layout.row * BLOCK, n)


@inline
def unmix_column(at: Any, inputs: Any, sizes: Any, values: Any, layout: Any, along: float, grad: Any) -> None:
    (streams, grad_read, grad_mixed), (n, width) = inputs, sizes
    for i in range(n):
        prefetch(after(streams, i * width), at, BLOCK * n * width)
        prefetch(after(grad_mixed, i * width), at, BLOCK * n * width)
        value = weighted(at, grad_mixed, width, after(values, (layout.mix + i * layout.row) * BLOCK), BLOCK, n)
        value = fma(grad_read[at], values[i * layout.step * BLOCK], value)
        after(grad, i * width)[at] = fma(after(streams, i * width)[at], along, value)


@inline
def read_column(at: Any, streams: Any, sizes: Any, values: Any, layout: Any, read: Any, mixed: Any) -> None:
    """`mix_column` for the identity, whose `mixed` is the streams themselves."""
    n, width = sizes
    read[at] = weighted(at, streams, width, values, BLOCK, n)


@inline
def unread_column(at: Any, inputs: Any, sizes: Any, values: Any, layout: Any, along: float, grad: Any) -> None:
    (streams, grad_read, grad_mixed), (n, width) = inputs, sizes
    for i in range(n):
        prefetch(after(streams, i * width), at, BLOCK * n * width)
        value = fma(grad_read[at], values[i * BLOCK], after(grad_mixed, i * width)[at])
        after(grad, i * width)[at] = fma(after(streams, i * width)[at], along, value)


@inline
def write_column(at: Any, written: Any, stream: Any, branch: Any, post: float) -> None:
    written[at] = fma(branch[at], post, stream[at])


@inline
def gather_column(at: Any, grad_branch: Any, grad: Any, width: int, post: Any, n: int) -> None:
    grad_branch[at] = weighted(at, grad, width, post, 1, n)


mix_token, unmix_token = each_column(mix_column), each_column(unmix_column)
read_token, unread_token = each_column(read_column), each_column(unread_column)
write_stream, gather_token = each_column(write_column), each_column(gather_column)


@inline
def loaded(scratch: Any, z: Any, tokens: int, entries: int) -> Any:
    """A block in the scratch row, with its tokens' z. Spare lanes repeat the last token."""
    for lane in range(BLOCK):
        own = after(z, min(lane, tokens - 1) * entries)
        for entry in range(entries):
            scratch[entry * BLOCK + lane] = own[entry]
    size = entries * BLOCK
    return coefficients.Block(scratch, after(scratch, size), after(scratch, 2 * size), after(scratch, 3 * size))


def unrolling(run: Any, *names: str) -> Kernel:
    """A kernel with a copy of `run` for the usual number of streams, whose short loops LLVM unrolls."""
    run.__qualname__ = "_".join(names)
    inline(run)

    def kernel(begin: int, end: int, arguments: Any) -> None:
        if arguments[0].entries == USUAL_STREAMS:
            run(begin, end, with_field(arguments[0], "entries", USUAL_STREAMS))
        else:
            run(begin, end, arguments[0])

    return kernel


def read(token: str, number: str, design: str) -> Kernel:
    layout_for, forward, _ = DESIGNS[design]
    each_token = read_token if design == "ihc" else mix_token

    def run(begin: int, end: int, args: Any) -> None:
        n, width, layout = args.entries, args.width, layout_for(args.entries)
        entries, scratch = layout.entries, tokens_at(number, args.scratch, begin * args.scratch_size)
        bias, scale, post = (
            tokens_at(number, args.bias, 0),
            tokens_at(number, args.scale, 0),
            tokens_at(number, args.post, 0),
        )
        for first in range(begin * BLOCK, end * BLOCK, BLOCK):
            tokens, streams = min(BLOCK, args.tokens - first), tokens_at(token, args.streams, first * n * width)
            block = loaded(scratch, tokens_at(number, args.z, first * entries), tokens, entries)
            forward(args, block, streams, tokens, bias, scale, entries)
            for lane in range(tokens):
                place, values, own = first + lane, after(block.values, lane), after(streams, lane * n * width)
                x, mixed = tokens_at(token, args.read, place * width), tokens_at(token, args.mixed, place * n * width)
                each_token(own, 0, width, (own, (n, width), values, layout, x, mixed))
                for i in range(n):
                    post[place * n + i] = values[(layout.post + i * layout.step) * BLOCK]

    return unrolling(run, "read", token, number, design)


@inline
def measure_gradients(grad: Any, inputs: Any, grad_post: Any, layout: Any, n: int, width: int) -> None:
    """One token's gradients of pre, post and mix."""
    streams, grad_read, grad_mixed = inputs
    for i in range(n):
        stream = after(streams, i * width)
        grad[i * layout.step * BLOCK] = dot(stream, grad_read, width)
        grad[(layout.post + i * layout.step) * BLOCK] = grad_post[i]
        for j in range(n if layout.entries > 2 * n else 0):
            grad[(layout.mix + i * layout.row + j) * BLOCK] = dot(stream, after(grad_mixed, j * width), width)


@inline
def token_of(inputs: Any, place: int, n: int, width: int) -> Any:
    streams, grad_read, grad_mixed = inputs
    return after(streams, place * n * width), after(grad_read, place * width), after(grad_mixed, place * n * width)


def read_backward(token: str, number: str, design: str) -> Kernel:
    layout_for, forward, backward = DESIGNS[design]
    each_token = unread_token if design == "ihc" else unmix_token

    def run(begin: int, end: int, args: Any) -> None:
        n, width, layout = args.entries, args.width, layout_for(args.entries)
        entries, scratch = layout.entries, tokens_at(number, args.scratch, begin * args.scratch_size)
        bias, scale = tokens_at(number, args.bias, 0), tokens_at(number, args.scale, 0)
        streams, grad_z = tokens_at(token, args.streams, 0), tokens_at(number, args.grad_z, 0)
        inputs = streams, tokens_at(token, args.grad_read, 0), tokens_at(token, args.grad_mixed, 0)
        for index in range(begin, end):
            first = index * BLOCK
            tokens = min(BLOCK, args.tokens - first)
            block = loaded(scratch, tokens_at(number, args.z, first * entries), tokens, entries)
            forward(args, block, after(streams, first * n * width), tokens, bias, scale, entries)
            for entry in range(entries):  # Spare lanes must add nothing to the sums.
                block.grad[lanes(entry)] = rows.zeros(scratch, BLOCK)
            for lane in range(tokens):
                own, grad_post = token_of(inputs, first + lane, n, width), tokens_at(number, args.grad_post, 0)
                measure_gradients(after(block.grad, lane), own, after(grad_post, (first + lane) * n), layout, n, width)

            bias_sums = cleared(tokens_at(number, args.bias_sums, index * padded(entries)), entries)
            scale_sums = cleared(tokens_at(number, args.scale_sums, index * padded(1)), 1)
            along = spill(scratch, backward(args, block, scale, bias_sums, scale_sums, entries))
            for lane in range(tokens):
                place, values = first + lane, after(block.values, lane)
                own, grad = token_of(inputs, place, n, width), tokens_at(token, args.grad_streams, place * n * width)
                each_token(grad, 0, width, (own, (n, width), values, layout, along[lane], grad))
                for entry in range(entries):
                    grad_z[place * entries + entry] = block.grad[entry * BLOCK + lane]

    return unrolling(run, "read_backward", token, number, design)


def write(token: str, number: str) -> Kernel:
    def run(begin: int, end: int, args: Any) -> None:
        n, width, post = args.entries, args.width, tokens_at(number, args.post, 0)
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            branch = tokens_at(token, args.branch, place * width)
            for j in range(place * n, place * n + n):
                stream, written = tokens_at(token, args.mixed, j * width), tokens_at(token, args.streams, j * width)
                write_stream(branch, 0, width, (written, stream, branch, post[j]))

    return unrolling(run, "write", token, number)


def write_backward(token: str, number: str) -> Kernel:
    def run(begin: int, end: int, args: Any) -> None:
        n, width = args.entries, args.width
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            grad = tokens_at(token, args.grad_streams, place * n * width)
            post, grad_post = tokens_at(number, args.post, place * n), tokens_at(number, args.grad_post, place * n)
            gather_token(grad, 0, width, (tokens_at(token, args.grad_branch, place * width), grad, width, post, n))
            for j in range(n):
                grad_post[j] = dot(after(grad, j * width), tokens_at(token, args.branch, place * width), width)

    return unrolling(run, "write_backward", token, number)

"""The kernels of silu(gate) * value. A token's two `halves` are its gate and its value."""

from typing import Any

from ..norm.passes import Kernel, each_column
from ..simd.llvm import inline
from ..simd.rows import after, tokens_at
from ..simd.vectors import fma, sigmoid
from .tokens import BLOCK


@inline
def product_column(at: Any, product: Any, halves: Any, width: int) -> None:
    gate = halves[at]
    product[at] = gate * sigmoid(gate) * after(halves, width)[at]


@inline
def gradient_column(at: Any, grad_halves: Any, halves: Any, grad_product: Any, width: int) -> None:
    gate = halves[at]
    opening = sigmoid(gate)
    opened = grad_product[at] * opening
    grad_halves[at] = opened * after(halves, width)[at] * fma(gate, fma(opening, -1.0, 1.0), 1.0)
    after(grad_halves, width)[at] = opened * gate


write_product, write_gradients = each_column(product_column), each_column(gradient_column)


def swiglu(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        width = args.width // 2
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            halves = tokens_at(token, args.halves, place * args.width)
            write_product(halves, 0, width, (tokens_at(token, args.product, place * width), halves, width))

    return kernel


def swiglu_backward(token: str, number: str) -> Kernel:
    def kernel(begin: int, end: int, arguments: Any) -> None:
        args = arguments[0]
        width = args.width // 2
        for place in range(begin * BLOCK, min(end * BLOCK, args.tokens)):
            halves = tokens_at(token, args.halves, place * args.width)
            grad_halves = tokens_at(token, args.grad_halves, place * args.width)
            grad_product = tokens_at(token, args.grad_product, place * width)
            write_gradients(halves, 0, width, (grad_halves, halves, grad_product, width))

    return kernel

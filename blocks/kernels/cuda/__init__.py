"""The CUDA kernels, in Triton. Each compiled kernel has to pass a check before its first use."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .. import portable
from ..operators import library
from . import launch

ROLES = {
    "norm": ("x", "s", "weight", "bias"),
    "add_norm": ("x", "s", "weight", "bias"),
    "backward": ("z", "grad_y", "grad_sum", "weight"),
}
for _name in ROLES:
    library.impl(_name, getattr(launch, _name), "CUDA")
# The threads of a wider token share memory. `auto` waits until that code has passed the tests on a GPU.
AUTOMATIC_WIDTH = {"norm": launch.HELD_FORWARD, "add_norm": launch.HELD_FORWARD, "backward": launch.HELD_BACKWARD}
passed: set[tuple[Any, ...]] = set()


def beyond(name: str, tokens: Tensor, insist: bool) -> str | None:
    if tokens.dtype == torch.float64:
        return "the CUDA kernels take no float64"
    if tokens.shape[-1] > AUTOMATIC_WIDTH[name] and not insist:
        return "the tokens do not fit in registers"
    return None


def prepare(name: str, arguments: tuple[Any, ...], insist: bool) -> str | None:
    """Check the kernel that this call of the operator needs, or say why there is none."""
    tokens = arguments[0]
    if reason := beyond(name, tokens, insist):
        return reason
    dtypes = [None if tensor is None else tensor.dtype for tensor in arguments[:4]]
    kernel = name, tokens.device, tokens.shape[-1], *dtypes, *arguments[5:]
    if kernel in passed:
        return None
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return None if insist else "the kernel cannot be checked while a graph is captured"
    with ThreadPoolExecutor(1) as pool:  # A new thread is outside the caller's modes, hooks and autocast.
        pool.submit(_check, name, arguments).result()
    passed.add(kernel)
    return None


def _check(name: str, arguments: tuple[Any, ...]) -> None:
    """Run the same kernel on three tokens, one far from zero, and compare with tensor operations on the CPU."""
    tensors, (_, *flags) = arguments[:4], arguments[4:]
    generator, width = torch.Generator().manual_seed(0), tensors[0].shape[-1]
    samples: list[Any] = []
    for like, role in zip(tensors, ROLES[name], strict=True):
        shape = (width,) if role in ("weight", "bias") else (3, width)
        sample = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        samples.append(None if like is None else sample.to(like.dtype))
    samples[0][0] += 100
    eps = 1e-2  # Large enough to show.
    moved = [None if sample is None else sample.to(tensors[0].device) for sample in samples]
    found, expected = getattr(launch, name)(*moved, eps, *flags), getattr(portable, name)(*samples, eps, *flags)
    if name == "norm":
        found, expected = [found], [expected]
    for value, truth in zip(found, expected, strict=True):
        if truth is not None and not _agrees(value.cpu(), truth):
            raise ArithmeticError(f"the {name} kernel gave a wrong result at width {width}")


def _agrees(found: Tensor, expected: Tensor) -> bool:
    tolerance = max(2 * torch.finfo(found.dtype).eps, 1e-4) * max(expected.abs().max().item(), 1)
    return (found.float() - expected.float()).abs().max().item() <= tolerance

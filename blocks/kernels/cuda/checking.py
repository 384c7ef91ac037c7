"""The check on first use: a compiled kernel has to agree with tensor operations on the CPU.

A few tokens reach the loops that only a large batch would, so the check stays quick at any width. No check can run
while a CUDA graph is captured, so `auto` then captures tensor operations, and `fused` the unchecked kernel.
"""

from typing import Any

import torch
from torch import Tensor

from .. import fallback
from .launch import ADD_UP, ADD_UP_ROWS, MOST_HELD

# Which of an operator's four tensors have one row for each token. The others are parameters.
HAS_TOKENS = {"norm": (True, True, False, False), "backward": (True, True, True, False)}
HAS_TOKENS["add_norm"] = HAS_TOKENS["norm"]
TOKENS, BLOCK_SIZE = 5, 3  # A whole block of the backward pass, and a shorter one.
EPS = 1e-2  # Large enough to show.
HUGE = 2.0**80  # Its square overflows. No square of a float16 does.


def check(name: str, kernel: Any, tensors: tuple[Any, ...], flags: tuple[Any, ...]) -> None:
    """Raise unless the kernel is right on random tensors of these dtypes, with one offset token and one huge token."""
    generator, width, device = torch.Generator().manual_seed(0), tensors[0].shape[-1], tensors[0].device

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    samples: list[Any] = []
    for like, has_tokens in zip(tensors, HAS_TOKENS[name], strict=True):
        sample = random(TOKENS, width) if has_tokens else random(width)
        samples.append(None if like is None else sample.to(like.dtype))
    sizes = torch.ones(TOKENS, 1, dtype=torch.float32, device="cpu")
    sizes[1] = 1 if tensors[0].dtype == torch.float16 else HUGE
    samples[0][0] += 100
    samples[0] *= sizes
    if name == "backward" and samples[2] is not None:
        samples[2] /= sizes  # Or the sum's gradient would drown the tiny one of the huge token.

    on_device = [None if sample is None else sample.to(device) for sample in samples]
    expected = getattr(fallback, name)(*samples, EPS, *flags)
    if name == "backward":
        agrees = _agree(kernel(*on_device, EPS, BLOCK_SIZE), expected, units=[1 / sizes, 1, 1])
    else:
        agrees = _agree(kernel(*on_device, EPS), expected, units=[1, sizes])
    if needs_long_sums(name, tensors[0]) and kernel.has_sums:
        columns = min(width, 2 * ADD_UP.block)  # Every program runs the same code, so two are enough.
        sums = random(ADD_UP_ROWS + 2, 2, columns)
        totals = [total if is_wanted else None for total, is_wanted in zip(sums.sum(0), flags[1:], strict=True)]
        padded = torch.nn.functional.pad(sums.to(device), (0, width - columns))
        agrees &= _agree(kernel.added_up(padded, columns), totals, units=[1, 1])
    if not agrees:
        raise ArithmeticError(f"the {name} kernel gave a wrong result at width {width}")


def needs_long_sums(name: str, tokens: Tensor) -> bool:
    """Whether the check adds up more blocks than one round takes.

    Their sums can fill gigabytes at the greatest widths, so there it waits for a batch that has so many blocks itself.
    """
    width = tokens.shape[-1] if tokens.dim() else 0
    return name == "backward" and (width <= MOST_HELD or tokens.numel() > ADD_UP_ROWS * width)


def _agree(found: Any, expected: Any, units: list[Any]) -> bool:
    """Each result is measured in its unit, in which the numbers of every token are near 1."""
    for value, truth, unit in zip(found, expected, units, strict=True):
        if truth is not None:
            tolerance = max(2 * torch.finfo(value.dtype).eps, 1e-4) * max((truth.float() / unit).abs().max().item(), 1)
            if not ((value.cpu().float() - truth.float()) / unit).abs().max().item() <= tolerance:
                return False
    return True

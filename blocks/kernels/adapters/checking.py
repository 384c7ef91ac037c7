"""The check that an adapter passes before its first use: both passes against the definition, on random tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from ..private import unwatched
from ..steps import Tensors, without_autocast
from .adapter import Adapter, Node

# The fewest fill two of Liger's blocks and part of a third. fla tunes itself on its first call, so a large batch gets
# enough to fill a GPU.
FEWEST_TOKENS, MOST_TOKENS = 67, 1031


def check(adapter: Adapter, like: Tensors) -> None:
    """Raises an error unless the adapter is right for tensors of these dtypes and widths."""
    device = like[0].device
    tokens = like[0].numel() // math.prod(adapter.shapes(like, tokens=1)[0])
    tokens = min(max(tokens, FEWEST_TOKENS), MOST_TOKENS)
    # The caller may be under a checkpoint, which must see nothing that is saved here.
    own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with unwatched(), torch.inference_mode(False), torch.enable_grad(), without_autocast(device.type), own_saving:
        generator, inputs = torch.Generator(device).manual_seed(0), []
        for own, shape, axes in zip(like, adapter.shapes(like, tokens), adapter.token_axes, strict=False):
            sample = torch.randn(shape, generator=generator, dtype=torch.float32, device=device)
            size = shape[-1] ** -0.5 if axes is None else 1  # Larger parameters would saturate the coefficients.
            inputs.append((size * sample).to(own.dtype).requires_grad_())
        wide = [own.detach().float().requires_grad_() for own in inputs]
        found, expected = _listed(Node.apply(adapter, *inputs)), _listed(adapter.definition(*wide))
        upstream = [torch.empty_like(output).normal_(generator=generator) for output in found]
        found += torch.autograd.grad(found, inputs, upstream)
        expected += torch.autograd.grad(expected, wide, [own.float() for own in upstream])

        is_coarse = adapter.uses_tf32 or any(own.itemsize == 2 for own in like)
        for value, truth in zip(found, expected, strict=True):
            tolerance = (2e-2 if is_coarse else 1e-4) * max(truth.abs().max().item(), 1)
            if value.shape != truth.shape or not (value - truth).abs().max().item() <= tolerance:
                raise ArithmeticError(f"{type(adapter).__name__} gave a wrong result for {tuple(inputs[0].shape)}")


def _listed(outputs: Any) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]

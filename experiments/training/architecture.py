"""Checks that a user's model is a causal language model. One that sees its target would win every comparison."""

import torch
from torch import Tensor, nn

from blocks.rewiring.stand_ins import left_as_it_was

from ..errors import SeesLaterTokens, UserError

CUTS, TOLERANCE = 4, 1e-4


@torch.no_grad()
def check(model: nn.Module, vocabulary_size: int, context: int, device: torch.device) -> None:
    """Spoils the model's weights: as they start, a zero gate or head would hide what it can see."""
    model.to(device)
    _check_causal(model, vocabulary_size, context, device)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            inputs = parameter[0].numel() if parameter.dim() > 1 else 1
            parameter.add_(torch.randn_like(parameter), alpha=0.3 / inputs**0.5)
    _check_causal(model, vocabulary_size, context, device)


def _check_causal(model: nn.Module, vocabulary_size: int, context: int, device: torch.device) -> None:
    ids = torch.randint(vocabulary_size, (2, context), device=device)
    others = (ids + torch.randint_like(ids, 1, vocabulary_size)) % vocabulary_size
    cuts = sorted({1 + (context - 2) * part // (CUTS - 1) for part in range(CUTS)}) if context > 1 else []
    for training in True, False:
        model.train(training)
        logits = _logits(model, ids, vocabulary_size)
        for cut in cuts:
            changed = _logits(model, torch.cat([ids[:, :cut], others[:, cut:]], 1), vocabulary_size)
            if (changed - logits)[:, :cut].abs().max() > TOLERANCE * logits.std():
                raise SeesLaterTokens(
                    f"it can see later tokens: changing those from place {cut} on changed the logits before it. "
                    "Its attention, norms and ordering may each look only at a token and those before it."
                )


def _logits(model: nn.Module, ids: Tensor, vocabulary_size: int) -> Tensor:
    torch.manual_seed(0)  # The same dropout each time.
    tensors = {tensor: tensor.clone() for tensor in (*model.parameters(), *model.buffers())}
    with left_as_it_was(model):  # A causal model may learn from a call, as one that balances its experts does.
        logits = model(ids)
    for tensor, values in tensors.items():
        tensor.data = values
    if not isinstance(logits, Tensor):
        raise UserError(f"it must return a tensor of logits, got {type(logits).__name__}.")
    if logits.shape[:-1] != ids.shape or logits.shape[-1] < vocabulary_size:
        raise UserError(f"it must return logits of shape {(*ids.shape, vocabulary_size)}, got {tuple(logits.shape)}.")
    return logits[..., :vocabulary_size].float()

"""Tells the parameters of the residual connections from those of the sublayers, for an optimizer."""

from collections.abc import Iterator

from torch import nn

from .layout import ENDS_A_STACK, End
from .residual import SublayerWrapper
from .stack import Residuals, Stack


def residual_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """Yield the names and parameters that our wrappers and ends own, as `model.named_parameters()` gives them.

    These are the norms, gates and designs of every `SublayerWrapper`, and what `final_norm` has built. In a rewired
    model they are all that `rewire` has added. Use them to keep these parameters out of Muon and of weight decay, or to
    give them a learning rate of their own.

    Args:
        model: Any module. If you shard it, call this afterwards, because sharding replaces the parameters.

    Examples:
        >>> stack = blocks.TransformerStack(64, heads=4, depth=1, ordering="rezero")
        >>> [name for name, _ in blocks.residual_parameters(stack)]
        ['blocks.0.gate']
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"residual_parameters takes a torch.nn.Module, got {type(model).__name__}.")
    ours = {parameter for module in model.modules() for parameter in _owned_by(module)}
    return ((name, parameter) for name, parameter in model.named_parameters() if parameter in ours)


def _owned_by(module: nn.Module) -> list[nn.Parameter]:
    if isinstance(module, (SublayerWrapper, End)) or ENDS_A_STACK in vars(module):
        return list(module.parameters())
    if isinstance(module, Residuals):
        return [getattr(module, name) for name in module.gate_names.values()]
    return list(module.final_norm.parameters()) if isinstance(module, Stack) else []

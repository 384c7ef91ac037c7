"""Runs a block's own forward pass under another ordering.

The block gets a `Stream` that holds what the wrapper has read, and `places.py` answers what the block does with it. The
classes in `hooks.py` make the block's own norms stand aside.
"""

import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..calls import first_of, with_first
from ..design import has_a_state, has_streams, why_no_arithmetic
from ..initialising import INITIALISED
from ..residual import SublayerWrapper
from ..stack import Residuals
from ..streams import WITH_BACKEND
from . import wiring
from .places import OTHER_PATH, Written, entering
from .plan import Origin, Step
from .state import State, carrying, state_of, tokens_of
from .stream import Stream, without_streams


class Rewiring(Residuals):
    """The wrappers of one block, as `step0_residual` and so on. That of a stack's last block holds the `end` too."""

    origin: Origin
    layer: int
    steps: tuple[Step, ...]
    name: str
    format: int
    """The version of the rules by which it was wired."""
    bypassed: int | None = None
    """How many final norms of the model its stack bypasses, if that is known."""
    continues_a_state: bool | None
    """None in an old pickle that cannot tell."""
    ends_the_stack = False
    """Set if its block hands its output to another final norm than the model's function."""

    def __init__(self, wrappers: list[SublayerWrapper]) -> None:
        super().__init__([f"step{number}" for number in range(len(wrappers))], wrappers)
        self.end: nn.Module | None = None
        self.end_scale = 1.0
        self.libraries: list[str] = []  # See `saving.Library`.
        self.wiring = nn.Buffer(torch.zeros(wiring.SIZE, dtype=torch.float32))

    @property
    def wrappers(self) -> list[SublayerWrapper]:
        return [self.wrapper_of(name) for name in self.names]

    @property
    def last_wrapper(self) -> SublayerWrapper:
        return self.wrapper_of(self.names[-1])

    @property
    def design(self) -> Any:
        """That of its last step, which made the state that the block returns."""
        return self.last_wrapper.design

    @property
    def split(self) -> Any:
        return self.last_wrapper.split

    @property
    def turn(self) -> tuple[int, int]:
        """It is larger for a block that runs later."""
        return (0, 0) if self.origin is None else (self.origin.turn, self.layer)

    @property
    def role(self) -> list[str]:
        """How its block's function differs from that of the blocks in the middle."""
        differences = {"first": has_a_state(self.design) and not self.continues_a_state, "last": self.end is not None}
        return [name for name, holds in differences.items() if holds]

    def forward(self, given: Tensor, run_block: Callable[[Tensor], Any]) -> Any:
        result = run_block(entering(self, self.state_from(given), self.steps[0].arithmetic))
        last = first_of(result)
        if not (isinstance(last, Stream) and isinstance(last.place, Written)):
            raise RuntimeError(OTHER_PATH.format(name=self.name, what="it did not return the sum of all its branches"))
        state = last.place.state if self.end is None else self.end(last.place.state)
        state = state if self.end_scale == 1 else state * self.end_scale
        return self.marked(with_first(without_streams(result), state))

    def marked(self, result: Any) -> Any:
        """The block's result, as the model gets it."""
        if self.end is not None or not has_a_state(self.design) or isinstance(first_of(result), State):
            return result
        return with_first(result, carrying(first_of(result), self))

    def check_unread(self) -> None:
        """Only plain tensors leave a compiled checkpoint, so the model would see the whole state."""
        if self.end is None and has_a_state(self.design) and getattr(self.origin, "is_read", False):
            raise RuntimeError(
                "This model reads the outputs of its blocks, so do not compile a checkpoint around them."
            )

    def state_from(self, given: Tensor) -> Tensor:
        if isinstance(given, State) and self.continues_a_state is False:
            if not given.is_derived:
                raise RuntimeError(f"{self.name} was the first block of its design, but another block ran before it.")
            return tokens_of(given)
        is_compiled = torch.compiler.is_dynamo_compiling()
        if isinstance(given, State) and (is_compiled or not given.is_derived or given.maker.origin == self.origin):
            return state_of(given)
        if self.continues_a_state and not is_compiled:  # See `carrying`.
            design = self.design
            advice = (
                "It may only be scaled and added to, and not in place."
                if has_streams(design)
                else why_no_arithmetic(design)
            )
            raise RuntimeError(
                f"Under a design, {self.name} needs the output of the block before it. The model has changed that "
                f"output, or has skipped the stack's first block. {advice}"
            )
        return given

    def check(self, stored: Tensor) -> None:
        if found := wiring.difference(self, stored):
            raise wiring.OtherWiring(f"{found}.")

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers loads a model or an adapter by assigning tensors. Those without its mark are empty memory."""
        if name == wiring.KEY and getattr(value, INITIALISED, False):
            self.check(value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Our designs stay float32 in a half-precision model, where a small update would not move a bias of 3."""
        designs = [module for module in self.modules() if isinstance(module, WITH_BACKEND)]
        wide = {own for design in designs for parameter in design.parameters() for own in (parameter, parameter.grad)}

        def keeping_wide(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor in wide and result.itemsize < 4:
                return (result if tensor.is_meta else tensor).to(result.device, torch.float32)
            return result

        return super()._apply(keeping_wide, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + wiring.KEY] = wiring.wiring_of(self).to(self.wiring.device)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        if (key := prefix + wiring.KEY) in state:
            wiring.check(self, state[key], errors=others[-1])
            state[key] = wiring.wiring_of(self)
        super()._load_from_state_dict(state, prefix, *others)


def input_name(block: nn.Module) -> str:
    return next(iter(inspect.signature(block.forward).parameters), "")

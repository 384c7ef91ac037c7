"""Changes a model according to a plan: it adds the wrappers, lends them the model's norms, and hooks those."""

import copy
import itertools
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checks import DTYPES
from ...design import OrderingLike, Site
from ...layout import lay_out, wrap_block
from ...residual import PLACES, SublayerWrapper
from ..formulas import EPS_NAMES, is_usable_eps
from ..subclasses import change_class, subclass
from . import running
from .plan import Plan, Step
from .running import Borrowed, Rewired, Rewiring
from .tracing import Refusal


class Installation:
    """The changes to one model. `undo.close()` takes them all back, and `norms` counts what became of its norms."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.undo, self.norms = model, ExitStack(), Counter[str]()
        self.unused: list[nn.Module] = []
        self.warnings: list[str] = []

    def prepare(self, stacks: list[list[str]]) -> None:
        """In eval mode nn.TransformerEncoder would hand its layers nested tensors, and drop their padding mask."""
        for stack in stacks:
            for name, module in self.model.named_modules():
                if isinstance(module, nn.TransformerEncoder) and stack[0].startswith(name):
                    self.set(module, "use_nested_tensor", False)

    def install(self, plan: Plan, ordering: OrderingLike) -> None:
        names, counts = list(plan.blocks), [len(steps) for steps in plan.blocks.values()]
        template = _first_norm(self.model, plan)
        eps = next((getattr(template, name) for name in EPS_NAMES if is_usable_eps(template, name)), None)
        neutral = _neutral_copy(template, plan.dim)

        def build_block(at: Site) -> Rewiring:
            name, wrappers = names[at.layer], wrap_block(at, ordering)
            if len(wrappers) != at.sublayers:
                raise Refusal(name, "its sublayers run one after another, so they cannot be made parallel")
            return Rewiring(name, plan.blocks[name], wrappers)

        def new_norm(dim: int, eps: float) -> nn.Module:
            return copy.deepcopy(neutral)

        dtype = _first_weight(self.model.get_submodule(names[0])).dtype
        first = Site(plan.dim, new_norm, eps or 1e-5, dtype=dtype, layer=0, sublayers=counts)
        rewirings, end = lay_out(first, ordering, build_block)
        last = rewirings[-1].last_wrapper
        rewirings[-1].end = self._end(plan, last, end)
        for name, rewiring in zip(names, rewirings, strict=True):
            self._install_block(self.model.get_submodule(name), rewiring)
        for name, rewiring in zip(names[:-1], rewirings, strict=False):
            if rewiring.last_wrapper.design is not None:
                self.undo.enter_context(self.model.get_submodule(name).register_forward_hook(running.mark_state))
        if last.design is not None and plan.final_norm is not None:
            final_norm = self.model.get_submodule(plan.final_norm)
            self.undo.enter_context(final_norm.register_forward_pre_hook(running.refuse_a_state))

    def _install_block(self, block: Any, rewiring: Rewiring) -> None:
        for name, step in zip(rewiring.names, rewiring.steps, strict=True):
            self._lend_norms(block, step, rewiring.wrapper_of(name))
            self._hook_norms(block, step)
        original: Any = type(block)
        self.set(block, "input_name", running.input_name(block))
        self.set(block, "rewiring", rewiring.to(_first_weight(block).device).train(block.training))
        if not change_class(block, subclass(original, Rewired)):
            raise Refusal(rewiring.name, "its forward method has been replaced")
        self.undo.callback(change_class, block, original)

    def _lend_norms(self, block: nn.Module, step: Step, wrapper: SublayerWrapper) -> None:
        """A norm stays in its place if the ordering has one there. Otherwise it moves to a free place."""
        wanted = [place for place in PLACES if getattr(wrapper, place) is not None]
        spare = [name for place, names in step.norms.items() if place not in wanted for name in names]
        for place in wanted:
            if place in step.norms:
                setattr(wrapper, place, Borrowed(block, step.norms[place]))
                self.norms["kept"] += len(step.norms[place])
            elif spare:
                setattr(wrapper, place, Borrowed(block, (spare.pop(0),)))
                self.norms["moved"] += 1
            else:
                self.norms["added"] += 1
        for name in spare:
            self._freeze(block.get_submodule(name))

    def _hook_norms(self, block: nn.Module, step: Step) -> None:
        hooks: list[tuple[Any, Any]] = [(name, partial(running.give_tokens, name)) for name in step.norms_in]
        hooks += [(step.norm_out, running.give_stream), (step.norm_branch, running.keep_input)]
        for name, hook in hooks:
            if name is not None:
                norm = block.get_submodule(name)
                if hook is not running.keep_input:
                    self.undo.enter_context(norm.register_forward_pre_hook(running.stand_aside))
                self.undo.enter_context(norm.register_forward_hook(hook))

    def _end(self, plan: Plan, last: SublayerWrapper, end: Any) -> nn.Module | None:
        """The model applies its own final norm after the last block. It changes only if the two orderings differ."""
        wanted, own = last.ordering.final_norm, plan.final_norm
        if wanted and not plan.needs_final_norm and own is None:
            self.norms["added"] += 1
            return end
        if own is not None and plan.needs_final_norm and not wanted:
            norm = self.model.get_submodule(own)
            self.undo.enter_context(norm.register_forward_hook(running.give_input))
            self._freeze(norm)
        elif own is not None:
            self.norms["kept"] += 1
        elif plan.needs_final_norm and not wanted:
            self.warnings.append("It found no norm right after the last block, so any later one still applies.")
        if last.design is None:
            return None
        del end.norm
        return end

    def _freeze(self, norm: nn.Module) -> None:
        """DDP would wait for the gradient of a parameter that is not used."""
        self.norms["frozen"] += 1
        self.unused.append(norm)
        for parameter in norm.parameters():
            self.undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if hasattr(owner, name):
            self.undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)


def _first_weight(block: nn.Module) -> Tensor:
    """The first matrix of the narrowest dtype, because a half model may keep some parts in float32."""
    weights = [weight for weight in block.parameters() if weight.dtype in DTYPES]
    return min(weights, key=lambda weight: (weight.dim() < 2, weight.itemsize), default=torch.empty(0))


def _first_norm(model: nn.Module, plan: Plan) -> nn.Module:
    for block, steps in plan.blocks.items():
        for names in (names for step in steps for names in step.norms.values()):
            return model.get_submodule(f"{block}.{names[0]}")
    raise Refusal(next(iter(plan.blocks)), "its stack has no norm module on the stream or at the end of a branch")


@torch.no_grad()
def _neutral_copy(norm: nn.Module, dim: int) -> nn.Module:
    """A new norm of the same kind. Gains start at 1 in most classes and at 0 in Gemma's, so both are tried."""
    neutral = copy.deepcopy(norm).requires_grad_()
    parameters = list(neutral.parameters())
    if not parameters or parameters[0].is_meta:
        return neutral
    token = torch.arange(dim).mul(2).sin().to(parameters[0]).view(1, 1, dim)

    def distance_from_the_token(values: tuple[int, ...]) -> float:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.fill_(value)
        return (neutral.forward(token) - token).float().norm().item()

    distance_from_the_token(min(itertools.product((1, 0), repeat=len(parameters)), key=distance_from_the_token))
    return neutral

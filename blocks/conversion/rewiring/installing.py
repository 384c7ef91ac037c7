"""Changes a model according to a plan: it adds the wrappers, lends them the model's norms, and hooks those."""

import copy
import itertools
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...checks import DTYPES
from ...design import Design, OrderingLike, Site
from ...layout import lay_out, wrap_block
from ...residual import PLACES, SublayerWrapper
from ..formulas import EPS_NAMES, is_usable_eps
from ..subclasses import change_class, subclass
from . import hooks, running, saving, weights
from .hooks import Borrowed, Rewired
from .plan import Origin, Placed, Plan, Step
from .running import Rewiring
from .state import return_tokens
from .tracing import Refusal


class Installation:
    """The changes to one model. `undo.close()` takes them all back, and `norms` counts what became of its norms."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.undo, self.norms = model, ExitStack(), Counter[str]()
        self.unused: list[nn.Module] = []

    def prepare(self, stacks: list[list[str]]) -> None:
        """In eval mode nn.TransformerEncoder would hand its layers nested tensors, and drop their padding mask."""
        for stack in stacks:
            for module in self.around(stack[0]).values():
                if isinstance(module, nn.TransformerEncoder):
                    self.set(module, "use_nested_tensor", False)

    def around(self, block: str) -> dict[str, nn.Module]:
        """The modules that hold the block, by name, from the model inwards."""
        parts = block.split(".")
        names = [".".join(parts[:count]) for count in range(len(parts))]
        return {name: self.model.get_submodule(name) for name in names}

    def install_plan(self, plan: Plan, ordering: OrderingLike, described: str) -> bool:
        """Return whether the ordering ends in a norm."""
        return self.install(Origin.of(plan, described), plan.placed(weights.FORMAT), ordering)

    def install(self, origin: Origin, blocks: list[Placed], ordering: OrderingLike) -> bool:
        laid_out = self._lay_out(origin, blocks, ordering)
        for placed, rewiring in [(placed, copy.deepcopy(laid_out[placed.layer])) for placed in blocks]:
            rewiring.origin, rewiring.layer = origin, placed.layer
            rewiring.name, rewiring.format = placed.name, placed.format
            # A design has one norm in each step, and a model's second stays so that it starts as the same function.
            steps = zip(placed.steps, rewiring.wrappers, strict=True)
            rewiring.steps = tuple(step if own.design is None else step.with_one_norm() for step, own in steps)
            rewiring.continues_a_state = placed.layer > 0 and _has_a_state(laid_out[placed.layer - 1])
            if placed.format == 1:
                rewiring.end_scale = 1.0
            self._install_block(self.model.get_submodule(placed.name), rewiring)
        if laid_out[-1].end is not None:
            self._hook_owners(origin, blocks[-1].name, _has_a_state(laid_out[-1]))
        saving.watch()
        return laid_out[-1].last_wrapper.ordering.final_norm

    def _lay_out(self, origin: Origin, blocks: list[Placed], ordering: OrderingLike) -> list[Rewiring]:
        template = _first_norm(self.model, blocks)
        eps = next((getattr(template, name) for name in EPS_NAMES if is_usable_eps(template, name)), None)
        neutral = neutral_copy(template, origin.dim)

        def build_block(at: Site) -> Rewiring:
            if len(wrappers := wrap_block(at, ordering)) != at.sublayers:
                name = next((placed.name for placed in blocks if placed.layer == at.layer), origin.first_block)
                raise Refusal(name, "its sublayers run one after another, so they cannot be made parallel")
            return Rewiring(wrappers)

        def new_norm(dim: int, eps: float) -> nn.Module:
            return copy.deepcopy(neutral)

        dtype = _first_weight(self.model.get_submodule(blocks[0].name)).dtype
        first = Site(origin.dim, new_norm, eps or 1e-5, dtype=dtype, layer=0, sublayers=origin.sublayers)
        rewirings, end = lay_out(first, ordering, build_block)
        last = rewirings[-1]
        if origin.may_add_final_norm and last.last_wrapper.ordering.final_norm:
            self.norms["added"] += 1
            last.end = end
        elif last.last_wrapper.design is not None:  # The model applies its own final norm, or has none.
            del end.norm
            last.end, last.end_scale = end, 1 / getattr(end.design, "initial_scale", 1)
        return rewirings

    def _install_block(self, block: Any, rewiring: Rewiring) -> None:
        for step, wrapper in zip(rewiring.steps, rewiring.wrappers, strict=True):
            if wrapper.norm_branch is not None and step.tail and not (step.norm_branch or step.source):
                raise Refusal(
                    rewiring.name,
                    f"it {step.tail} a branch that is not one module's output, and a norm of the branch would undo "
                    "that. Turn its dropout and DropPath off, or choose an ordering without that norm",
                )
            self.lend_norms(block, step, wrapper)
            self._hook_norms(block, step)
        original: Any = type(block)
        self.set(block, "input_name", running.input_name(block))
        self.set(block, "rewiring", rewiring.to(_first_weight(block).device).train(block.training))
        mixin = hooks.RewiredSequential if isinstance(block, nn.Sequential) else Rewired
        if not change_class(block, subclass(original, mixin)):
            raise Refusal(rewiring.name, "its forward method has been replaced")
        self.undo.callback(change_class, block, original)
        for handle in hooks.hook_branches(block):
            self.undo.enter_context(handle)
        if rewiring.end is None and _has_a_state(rewiring):
            self.undo.enter_context(block.register_forward_hook(running.mark_state, prepend=True))

    def lend_norms(self, block: nn.Module, step: Step, wrapper: SublayerWrapper) -> None:
        """A norm stays in its place if the ordering has one there. Otherwise it moves to a free place."""
        wanted = [place for place in PLACES if getattr(wrapper, place) is not None]
        spare = [name for place, names in step.norms.items() if place not in wanted for name in names]
        for place in wanted:
            if names := step.norms.get(place) or ((spare.pop(0),) if spare else ()):
                setattr(wrapper, place, Borrowed(block, names, step.norm_branch in names))
            self.norms["kept" if place in step.norms else "moved" if names else "added"] += len(names) or 1
        for name in spare:
            self._freeze(block.get_submodule(name))

    def _hook_norms(self, block: nn.Module, step: Step) -> None:
        own: list[tuple[Any, Any]] = [(name, partial(hooks.give_tokens, name)) for name in step.norms_in]
        for name, hook in [*own, (step.norm_out, hooks.give_stream)]:
            if name is not None:
                norm = block.get_submodule(name)
                self.undo.enter_context(norm.register_forward_pre_hook(hooks.stand_aside))
                self.undo.enter_context(norm.register_forward_hook(hook))

    def _hook_owners(self, origin: Origin, last_block: str, has_a_state: bool) -> None:
        around, path = self.around(last_block), last_block.rpartition(".")[0]
        for name in [name for name, module in around.items() if type(module).forward is not nn.Module.forward][-1:]:
            check = partial(hooks.check_end, path.removeprefix(name).lstrip("."), origin.first_block)
            self.undo.enter_context(around[name].register_forward_pre_hook(check))
        for name, module in around.items() if has_a_state else ():
            if (not name or is_pretrained(module)) and return_tokens not in module._forward_hooks.values():
                self.undo.enter_context(module.register_forward_hook(return_tokens))

    def bypass(self, name: str) -> None:
        """For a final norm that the ordering has no place for."""
        norm = self.model.get_submodule(name)
        if hooks.give_input not in norm._forward_hooks.values():
            self.undo.enter_context(norm.register_forward_hook(hooks.give_input))
            self._freeze(norm)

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


def is_pretrained(module: nn.Module) -> bool:
    """A model cannot be one of transformers unless that is loaded."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _has_a_state(rewiring: Rewiring) -> bool:
    design = rewiring.last_wrapper.design
    return design is not None and type(design).read is not Design.read


def _first_weight(block: nn.Module) -> Tensor:
    """The first matrix of the narrowest dtype, because a half model may keep some parts in float32."""
    weights = [weight for weight in block.parameters() if weight.dtype in DTYPES]
    return min(weights, key=lambda weight: (weight.dim() < 2, weight.itemsize), default=torch.empty(0))


def _first_norm(model: nn.Module, blocks: list[Placed]) -> nn.Module:
    for block in blocks:
        for names in (names for step in block.steps for names in step.norms.values()):
            return model.get_submodule(f"{block.name}.{names[0]}")
    raise Refusal(blocks[0].name, "its stack has no norm module on the stream or at the end of a branch")


@torch.no_grad()
def neutral_copy(norm: nn.Module, dim: int) -> nn.Module:
    """A new norm of the same kind. Gains start at 1 in most classes and at 0 in Gemma's, so both are tried."""
    without_hooks = {id(own): type(own)() for own in (norm._forward_hooks, norm._forward_pre_hooks)}
    neutral = copy.deepcopy(norm, without_hooks).requires_grad_()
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

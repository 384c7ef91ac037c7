"""Changes a model according to a plan: it adds the wrappers, lends them the model's norms, and sets those aside."""

import copy
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import DTYPES
from ..conversion.formulas import EPS_NAMES, is_usable_eps
from ..design import NormLike, OrderingLike, Site, has_a_state
from ..layout import as_an_end, lay_out, wrap_block
from ..orderings import PLACES
from ..private import hooks_after
from ..residual import SublayerWrapper
from ..subclasses import change_class, subclass
from . import ending, hooks, running, saving
from .finding import LISTS
from .hooks import Borrowed, Rewired
from .new_norms import first_norm, neutral_copy
from .norm_functions import Norm, NormFunction, parameter_names
from .plan import Origin, Placed, Refusal, Step
from .running import Rewiring
from .state import return_tokens
from .wiring import KEEPS_BRANCH_NORMS

NEW_NORM = "norm_rewiring"
"""The name of a new final norm. It ends so that PEFT's `modules_to_save=["rewiring"]` finds it."""


class Installation:
    """The changes to one model. `undo.close()` takes them all back, and `norms` counts what became of its norms."""

    def __init__(self, model: nn.Module, will_be_loaded: bool = False) -> None:
        self.will_be_loaded = will_be_loaded
        self.model, self.undo, self.norms = model, ExitStack(), Counter[str]()
        self.unused: list[tuple[nn.Module, str]] = []
        """The frozen parameters, each as a module and a name within it."""
        self._sites: dict[Origin, Site] = {}
        self._devices: dict[Origin, torch.device] = {}
        """That of each stack's last block."""

    def prepare(self, stacks: list[list[str]]) -> None:
        """In eval mode nn.TransformerEncoder would hand its layers nested tensors, and drop their padding mask."""
        for stack in stacks:
            for module, _ in self.around(stack[0]):
                if isinstance(module, nn.TransformerEncoder):
                    self.set(module, "use_nested_tensor", False)

    def around(self, block: str) -> list[tuple[nn.Module, str]]:
        """The modules that hold the block, from its list outwards, each with its path to that list."""
        parts = block.split(".")[:-1]
        cuts = range(len(parts), -1, -1)
        return [(self.model.get_submodule(".".join(parts[:cut])), ".".join(parts[cut:])) for cut in cuts]

    def install(
        self, origin: Origin, blocks: list[Placed], ordering: OrderingLike, norm: NormLike | None = None
    ) -> bool:
        """Return whether the ordering ends in a norm."""
        self._sites[origin] = self._first_site(origin, blocks, norm)
        laid_out = self._lay_out(origin, blocks, ordering)
        holders = [self.model.get_submodule(blocks[0].name), *(own for own, _ in self.around(blocks[0].name))]
        libraries: list[str] = [saving.wrapped(library) for library in saving.libraries_of(holders)]
        for placed, rewiring in [(placed, copy.deepcopy(laid_out[placed.layer])) for placed in blocks]:
            rewiring.origin, rewiring.layer, rewiring.libraries = origin, placed.layer, libraries
            rewiring.name, rewiring.format, rewiring.bypassed = placed.name, placed.format, placed.bypassed
            # A design has one norm in each step, and a model's second stays so that it starts as the same function.
            steps = zip(placed.steps, rewiring.wrappers, strict=True)
            rewiring.steps = tuple(step if own.design is None else step.with_one_norm() for step, own in steps)
            rewiring.continues_a_state = placed.layer > 0 and _has_a_state(laid_out[placed.layer - 1])
            if placed.format >= KEEPS_BRANCH_NORMS:
                for step, wrapper in zip(rewiring.steps, rewiring.wrappers, strict=True):
                    self._keep_places(step, wrapper, origin)
            else:
                from ..legacy.rewired import wire_as_before

                wire_as_before(rewiring)
            self._install_block(self.model.get_submodule(placed.name), rewiring)
        self._devices[origin] = _first_weight(self.model.get_submodule(blocks[-1].name)).device
        if laid_out[-1].end is not None:
            self._hook_owners(origin, blocks[-1].name, _has_a_state(laid_out[-1]))
        return laid_out[-1].last_wrapper.ordering.final_norm

    def _first_site(self, origin: Origin, blocks: list[Placed], norm: NormLike | None) -> Site:
        weight = _first_weight(self.model.get_submodule(blocks[0].name))
        template = first_norm(self.model, blocks, origin.dim)
        eps = next((getattr(template, name) for name in EPS_NAMES if template and is_usable_eps(template, name)), None)
        if norm is None:
            if template is None:
                raise Refusal(
                    blocks[0].name, "its stack has no norm on the stream or at the end of a branch. Pass norm="
                )
            norm = partial(_copy_of, neutral_copy(template, origin.dim))
        device = "meta" if weight.is_meta else None
        site = Site(
            origin.dim, norm, eps or 1e-5, device=device, dtype=weight.dtype, layer=0, sublayers=origin.sublayers
        )
        site.will_be_loaded = self.will_be_loaded
        return site

    def _lay_out(self, origin: Origin, blocks: list[Placed], ordering: OrderingLike) -> list[Rewiring]:
        def build_block(at: Site) -> Rewiring:
            if len(wrappers := wrap_block(at, ordering)) != at.sublayers:
                name = next((placed.name for placed in blocks if placed.layer == at.layer), origin.first_block)
                raise Refusal(name, "its sublayers run one after another, so they cannot be made parallel")
            return Rewiring(wrappers)

        rewirings, end = lay_out(self._sites[origin], ordering, build_block)
        last = rewirings[-1]
        if origin.may_add_final_norm and last.last_wrapper.ordering.final_norm:
            self.norms["added"] += 1
            last.end = end
        elif last.design is not None:  # The model applies its own final norm, or has none.
            del end.norm
            last.end, last.end_scale = end, 1 / getattr(end.design, "initial_scale", 1)
        return rewirings

    def _keep_places(self, step: Step, wrapper: SublayerWrapper, origin: Origin) -> None:
        """A design changes the stream, so it puts no norm before a sublayer that had none before or after it."""
        if wrapper.design is None or wrapper.ordering.norm_branch or step.norms_in or step.norm_out:
            return
        if step.norm_branch is None and origin.norm is not None:  # The user has asked for norms.
            return
        scale = wrapper.ordering.input_scale / getattr(wrapper.design, "initial_scale", 1)  # No norm hides it now.
        wrapper.ordering = replace(
            wrapper.ordering, norm_in=False, norm_branch=bool(step.norm_branch), input_scale=scale
        )
        wrapper.norm_in, wrapper.norm_branch = None, self._sites[origin].norm() if step.norm_branch else None

    def _install_block(self, block: Any, rewiring: Rewiring) -> None:
        for step, wrapper in zip(rewiring.steps, rewiring.wrappers, strict=True):
            if wrapper.norm_branch is not None and step.tail and not (step.norm_branch or step.source):
                raise Refusal(
                    rewiring.name,
                    f"it {step.tail} a branch that is not one module's output, and a norm of the branch would undo "
                    "that. Turn its dropout and DropPath off, or choose an ordering without that norm",
                )
            is_replaced = rewiring.origin.norm is not None
            if isinstance(step.norm_branch, NormFunction) and (is_replaced or wrapper.norm_branch is None):
                raise Refusal(
                    rewiring.name,
                    f"it normalizes a branch with {step.norm_branch}, and a function cannot be taken out of a branch. "
                    "Make that norm a module, or keep it by choosing sandwich",
                )
            self._lend_norms(block, step, wrapper, is_replaced)
            for name in *step.norms_in, step.norm_out:
                hooks.set_aside(block, name, self.undo)
        original: Any = type(block)
        self.set(block, "input_name", running.input_name(block))
        self.set(block, "rewiring", rewiring.to(_first_weight(block).device).train(block.training))
        mixin = hooks.RewiredSequential if isinstance(block, nn.Sequential) else Rewired
        if not change_class(block, subclass(original, mixin, *rewiring.role)):
            raise Refusal(rewiring.name, "its forward method has been replaced")
        self.undo.callback(change_class, block, original)
        hooks.take_branches(block, self.undo)

    def _lend_norms(self, block: nn.Module, step: Step, wrapper: SublayerWrapper, is_replaced: bool) -> None:
        """A norm stays in its place if the ordering has one there. Otherwise it moves to a free place."""
        wanted = [place for place in PLACES if getattr(wrapper, place) is not None]
        if is_replaced:
            self.norms["added"] += len(wanted)
            wanted = []
        spare = [name for place, names in step.norms.items() if place not in wanted for name in names]
        for place in wanted:
            if names := step.norms.get(place) or ((spare.pop(0),) if spare else ()):
                setattr(wrapper, place, Borrowed(block, names, step.norm_branch in names))
            self.norms["kept" if place in step.norms else "moved" if names else "added"] += len(names) or 1
        for name in spare:
            self._freeze(block, name)

    def _hook_owners(self, origin: Origin, last_block: str, carries_a_state: bool) -> None:
        around = self.around(last_block)
        owner, path = next((own for own in around if type(own[0]).forward is not nn.Module.forward), around[-1])
        self.undo.enter_context(owner.register_forward_pre_hook(partial(hooks.check_end, path, origin.first_block)))
        for module, _ in around if carries_a_state else ():
            is_called = module is self.model or saving.is_pretrained(module)
            if is_called and return_tokens not in hooks_after(module).values():
                self.undo.enter_context(module.register_forward_hook(return_tokens))

    def end(self, at: str, function: Norm | None, origin: Origin | None) -> None:
        """Bypass a final norm, or give its place to a new norm of the stack from `origin`.

        `at` names that norm. If it is a function, or a module that the embedding uses too, then it is the `function`,
        and `at` names the last block.
        """
        module: Any = self.model.get_submodule(at)
        if any(isinstance(hook, ending.NewEnd) and hook.function is None for hook in hooks_after(module).values()):
            return  # Two stacks share it.
        # A new norm lies inside the old one if it can, so that FSDP gathers their weights together.
        holder, name = module, NEW_NORM
        if function is not None:
            holder, path = next(own for own in self.around(at) if not isinstance(own[0], LISTS))
            name = f"{path.replace('.', '_')}_{NEW_NORM}"
            self._follow_output(module, at, function)
        if not isinstance(function, str):
            self._freeze(self.model, function or at)
        if origin is not None:
            self.norms["added"] += 1
            self.set(
                holder, name, as_an_end(self._sites[origin].norm()).to(self._devices[origin]).train(holder.training)
            )
        if origin is not None and function is None:
            self.set(module, "__class__", subclass(type(module), ending.HoldsANorm))  # type: ignore[arg-type]
        hook = ending.NewEnd(holder, None if origin is None else name, function, origin)
        self.undo.enter_context(module.register_forward_hook(hook, prepend=function is not None))

    def _follow_output(self, last: Any, name: str, final_norm: Norm) -> None:
        if isinstance(final_norm, str):
            self.undo.enter_context(self.model.get_submodule(final_norm).register_forward_hook(ending.at_last))
        if last.rewiring.end is None:
            self._hook_owners(last.rewiring.origin, name, carries_a_state=False)
        last.rewiring.ends_the_stack = True
        self.undo.enter_context(self.model.register_forward_hook(ending.return_plain))

    def _freeze(self, owner: nn.Module, norm: Norm) -> None:
        """DDP would wait for the gradient of a parameter that is not used."""
        self.norms["frozen"] += 1
        for name in parameter_names(owner, norm):
            parameter = owner.get_parameter(name)
            self.unused.append((owner, name))
            self.undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if hasattr(owner, name):
            self.undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self.undo.callback(delattr, owner, name)
        setattr(owner, name, value)


def _has_a_state(rewiring: Rewiring) -> bool:
    return has_a_state(rewiring.design)


def _first_weight(block: nn.Module) -> Tensor:
    """The first matrix of the narrowest dtype, because a half model may keep some parts in float32."""
    weights = [weight for weight in block.parameters() if weight.dtype in DTYPES]
    return min(weights, key=lambda weight: (weight.dim() < 2, weight.itemsize), default=torch.empty(0))


def _copy_of(norm: nn.Module, dim: int, eps: float) -> nn.Module:
    return copy.deepcopy(norm)

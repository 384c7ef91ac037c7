"""All that is needed only to read rewired models of format 1: their folders, their state dicts and their pickles.

That format counted a second norm of a step as part of the sublayer, normalized a branch after the model's own scales,
left a design's end unscaled, and went on applying a final norm that reads only some tokens. A block keeps that wiring
once it has weights from then.
"""

import json
import logging
from dataclasses import replace
from typing import Any

from torch import nn

from ..conversion.rewiring.ending import NewEnd, at_last
from ..conversion.rewiring.hooks import Borrowed, Rewired, give_input
from ..conversion.rewiring.installing import Installation
from ..conversion.rewiring.new_norms import neutral_copy
from ..conversion.rewiring.norm_functions import Norm, NormFunction, parameter_names
from ..conversion.rewiring.plan import SCALES, Origin, Plan, Step
from ..conversion.rewiring.record import BASE, RECORD, Stack, base_prefix, ordering_from
from ..conversion.rewiring.weights import KEY, decoded
from ..orderings import PLACES, Ordering
from ..private import hooks_after
from ..residual import NAMED

UNSEEN_FINAL_NORMS = "_final_norms_of_format_1"
"""The attribute of a stack's last block that lists the bypassed norms which format 1 did not find."""
SHARED_FINAL_NORMS = "_shared_final_norms_of_format_1"
"""The same for those that the embedding uses too. Format 1 bypassed both calls."""


def _plans(record: dict[str, Any]) -> list[Plan]:
    return [
        Plan(own["dim"], {name: tuple(map(Step.from_json, steps)) for name, steps in own["blocks"]}, own["final_norm"])
        for own in record["stacks"]
    ]


def stacks_in(record: dict[str, Any]) -> list[Stack]:
    ordering = json.dumps({key: value for key, value in record["ordering"].items() if key != "terms"})
    return [(Origin.of(plan, ordering), plan.placed(format=1)) for plan in _plans(record)]


def bypassed(record: dict[str, Any], ends_in_a_norm: list[bool]) -> list[str]:
    pairs = zip(_plans(record), ends_in_a_norm, strict=True)
    return [str(plan.final_norm) for plan, wanted in pairs if plan.final_norm and plan.needs_final_norm and not wanted]


def difference(record: dict[str, Any], rewirings: list[Any], given: Any) -> str | None:
    """How the ordering that the user has passed differs from the recorded one."""
    stored, found = record["ordering"], [wrapper.ordering for own in rewirings for wrapper in own.wrappers]
    if "terms" in stored:
        return None if [Ordering(**terms) for terms in stored["terms"]] == found else f"that is {stored['own']}"
    ours = ordering_from(json.dumps(stored))
    same = given is None or NAMED.get(given, given) == NAMED.get(ours, ours)
    return None if same else f"that is {stored}"


def note_unseen(installation: Installation, last_block: str, norms: list[Norm]) -> None:
    model = installation.model
    unseen = [
        model.get_submodule(own) if isinstance(own, str) else [*map(model.get_parameter, parameter_names(model, own))]
        for own in norms
    ]
    if unseen:
        installation.set(model.get_submodule(last_block), UNSEEN_FINAL_NORMS, unseen)


def before_loading(block: Any, state: dict[str, Any], prefix: str, knows_its_modules: bool) -> None:
    """Give a block the wiring of format 1, if it is about to load all its weights from then.

    A plain model's weights may have the same keys. A state dict that still lists its modules tells the two apart.
    """
    rewiring, stored = block.rewiring, decoded(state.get(f"{prefix}rewiring.{KEY}"))
    own_keys = [prefix + name for name, _ in block.named_parameters()]
    has_wiring = any(key.startswith(f"{prefix}rewiring.") and key.endswith(KEY) for key in state)  # PEFT moves it.
    is_whole = not has_wiring and all(key in state for key in own_keys)
    if rewiring.format == 1 or not _could_have_been(rewiring) or not (stored["format"] == 1 if stored else is_whole):
        return

    def if_it_was_rewired(rewiring: Any, _: Any, __: str, metadata: dict[str, Any], *___: Any) -> None:
        handle.remove()
        if "version" in metadata:
            _wire_as_before(block, stored)

    if stored or not knows_its_modules:
        _wire_as_before(block, stored)
    else:
        handle = rewiring.register_load_state_dict_pre_hook(if_it_was_rewired)


def _could_have_been(rewiring: Any) -> bool:
    norms = [norm for step in rewiring.steps for norm in (*step.norms_in, step.norm_out)]
    is_newer = rewiring.origin.norm is not None or rewiring.steps[0].arithmetic
    return not (is_newer or any(isinstance(norm, NormFunction) for norm in norms))


def _wire_as_before(block: Any, stored: dict[str, Any] | None) -> None:
    rewiring = block.rewiring
    older = [_older(step, wrapper) for step, wrapper in zip(rewiring.steps, rewiring.wrappers, strict=True)]
    final_norms, shared = vars(block).pop(UNSEEN_FINAL_NORMS, []), vars(block).pop(SHARED_FINAL_NORMS, [])
    if stored is None and tuple(older) == rewiring.steps and rewiring.end_scale == 1 and not (final_norms or shared):
        return
    for norm in shared:
        norm.requires_grad_(False).register_forward_hook(give_input)
    for norm in final_norms:
        _apply_again(block, norm)
    for step, old, wrapper in zip(rewiring.steps, older, rewiring.wrappers, strict=True):
        if old.norm_branch != step.norm_branch:
            norms = [
                block.get_submodule(name).requires_grad_() for names in step.norms.values() for name in map(str, names)
            ]
            for place in (place for place in PLACES if isinstance(getattr(wrapper, place), Borrowed)):
                setattr(wrapper, place, neutral_copy(norms[0], rewiring.origin.dim))
            Installation(block).lend_norms(block, old, wrapper)
    rewiring.steps, rewiring.end_scale, rewiring.format = tuple(older), 1.0, 1
    if stored is None and (rewiring.layer == 0 or rewiring.end is not None or final_norms or shared):
        logging.getLogger("blocks").warning(
            f"These weights do not record their wiring, so {rewiring.name} is now wired as before version 0.3.0. "
            "If they are those of a plain model, load them before you rewire."
        )


def _apply_again(last_block: nn.Module, norm: Any) -> None:
    """`norm` is a bypassed module, or the parameters of a bypassed function."""
    hooks = hooks_after(norm if isinstance(norm, nn.Module) else last_block)
    for key in [key for key, hook in hooks.items() if hook in (give_input, at_last) or isinstance(hook, NewEnd)]:
        del hooks[key]
    for parameter in norm.parameters() if isinstance(norm, nn.Module) else norm:
        parameter.requires_grad_()


def _older(step: Step, wrapper: Any) -> Step:
    if isinstance(step.norm_branch, NormFunction):  # It stays in its place, where format 1 left it too.
        return step
    old = step.with_one_norm()
    changes = old != step or (step.tail == SCALES and step.norm_branch is None and wrapper.norm_branch is not None)
    return replace(old, source=None, tail="") if changes else step


def after_unpickling(model: nn.Module) -> None:
    """A pickled block did not know how it was rewired. Its model's config did."""
    for owner in model.modules():
        record = getattr(vars(owner).get("config"), RECORD, None)
        for origin, blocks in stacks_in(record) if record else []:
            for placed in blocks:
                name = placed.name.replace(BASE, base_prefix(owner), 1)
                block = dict(owner.named_modules()).get(name)
                if isinstance(block, Rewired) and block.rewiring.origin is None:
                    block.rewiring.origin, block.rewiring.layer = origin, placed.layer

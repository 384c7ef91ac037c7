"""Finds a model's stacks and traces them. It then checks that it has understood their wiring, or says what to do."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import first_of
from ..residual import SublayerWrapper
from . import finding
from .example import distance, tensors_in
from .installing import Installation
from .plan import Origin, Plan, Refusal
from .tracing import Trace


def planned(
    installation: Installation, layers: Any, run: Callable[[], Any]
) -> tuple[Trace, list[Plan], list[list[str]], list[Tensor]]:
    """The trace, a plan for each stack, the lists that are left alone, and the model's outputs."""
    model = installation.model
    stacks = _found(model, run) if layers is None else finding.named(model, layers)
    installation.prepare(stacks)
    before, trace = tensors_in(run()), _traced(model, stacks, run)
    left = [] if layers is not None else [own for own in stacks if not any(map(trace.adds_to_its_input, own))]
    try:
        plans = [trace.plan(stack) for stack in stacks if stack not in left]
        called = [stack for stack in left if trace.calls[stack[0]]]
        if not (plans or called):
            raise Refusal("this model", "the example ran no list of modules that each hold a norm")
        if not plans:
            raise Refusal(
                called[0][0], "it adds no branch to its first argument, or first scales or mixes that argument"
            )
        if inner := [stack for stack in called if finding.inner_lists(model, stack)]:
            raise Refusal(inner[0][0], "it adds no branch itself, and rewiring only the other lists would leave it out")
    except Refusal as refusal:
        advice = _advice(model, stacks, refusal.block, run, found_none=left == stacks)
        raise Refusal(refusal.block, refusal.reason + advice) from None
    _check_own_ordering(model, plans, trace, run, before)
    return trace, plans, left, before


def _advice(model: nn.Module, stacks: list[list[str]], block: str, run: Callable[[], Any], found_none: bool) -> str:
    """`layers=` helps only if some module adds a branch to its own input, which another trace shows."""
    inner = [name for stack in stacks if block in stack for own in finding.inner_lists(model, stack) for name in own]
    if not (inner or found_none):
        return ""
    trace = _traced(model, [finding.with_matrices(model)], run)
    adding = [name for name in trace.calls if trace.adds_to_its_input(name)]
    if set(adding) & set(inner):
        lists = [own for stack in stacks for own in finding.inner_lists(model, stack) or [stack]]
        return f". If the blocks are those inside it, pass layers={finding.spelled(model, lists)}"
    for name in reversed(adding) if found_none else ():
        with suppress(Refusal):
            _traced(model, [[name]], run).plan([name])
            return f". Pass the blocks as layers=. One of them may be {name}"
    own_loop = ". If the model's own loop makes the additions, move each into a module that returns x + branch(x)"
    return own_loop if found_none else ""


@contextmanager
def as_a_refusal(block: str, when: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # The model's code may raise anything.
        raise Refusal(block, f"{when}, the model raised {type(error).__name__}: {str(error).rstrip('.')}") from error


def _found(model: nn.Module, run: Callable[[], Any]) -> list[list[str]]:
    """Only running a list that holds no norm module shows whether its items are blocks with norm functions."""
    stacks = finding.candidates(model)
    if others := finding.without_norm_modules(model, stacks):
        trace = _traced(model, others, run)
        stacks += filter(None, ([name for name in stack if name in trace.with_functions] for stack in others))
    return stacks


def _traced(model: nn.Module, stacks: list[list[str]], run: Callable[[], Any]) -> Trace:
    blocks = [block for stack in stacks for block in stack]
    for block in blocks:
        if any(isinstance(module, SublayerWrapper) for module in model.get_submodule(block).modules()):
            raise Refusal(block, "it is built on SublayerWrapper, so pass the ordering where you build it")
    with as_a_refusal(blocks[0] if blocks else "this model", "while its stream was followed"):
        return Trace(model, blocks, run)


def _check_own_ordering(
    model: nn.Module, plans: list[Plan], trace: Trace, run: Callable[[], Any], before: list[Tensor]
) -> None:
    """Most models then give the same bits. A parallel block may add its branches in another order."""
    outputs: dict[str, Tensor] = {}

    def note(name: str, block: nn.Module, args: Any, result: Any) -> None:
        outputs[name] = first_of(result).clone()

    trial = Installation(model)
    with trial.undo, ExitStack() as hooks:
        blocks = [name for plan in plans for name in plan.blocks]
        for plan in plans:
            with as_a_refusal(plan.first_block, "as a check"):
                # The model lends a norm for every place, so the kind of new ones does not matter.
                trial.install(Origin.of(plan, ""), plan.placed(), plan.own_ordering, "rms")
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name)))
        try:
            after = tensors_in(run())
        except Exception as error:
            with as_a_refusal(next((name for name in blocks if name not in outputs), blocks[-1]), "as a check"):
                raise error
    expected: Any = {name: trace.calls[name][0].output for name in blocks}
    tolerance = max(1e-4, *(8 * torch.finfo(output.dtype).eps for output in outputs.values()))
    distances = [(name, distance([outputs[name]], [expected[name]])) for name in blocks]
    for name, moved in *distances, (blocks[-1], distance(after, before)):
        if math.isnan(moved):
            raise Refusal(name, "the example gives numbers that are not finite, so the result cannot be checked")
        if moved > tolerance:
            raise Refusal(name, f"rewired to its own ordering, the output differs from the old one by {moved:.2g}")

"""`blocks.rewire`: trace one call, check that the wiring is understood, and then install the ordering."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...calls import first_of
from ...design import NormLike, OrderingLike
from ...legacy import rewired as format1
from ...private import COMPILED
from ...residual import SublayerWrapper
from ...scaling import row_factors, scale_once
from . import finding, record, weights
from .example import distance, runner, tensors_in
from .installing import Installation, is_pretrained
from .norm_functions import UNNAMED, Norm, NormFunction
from .plan import Origin, Plan
from .running import Rewiring
from .stand_ins import StandIns
from .tracing import Refusal, Trace

log = logging.getLogger("blocks")
Model = TypeVar("Model", bound=nn.Module)


def rewire(
    model: Model,
    ordering: OrderingLike,
    *,
    norm: NormLike | None = None,
    example: tuple[Any, ...] | Mapping[str, Any] | None = None,
    layers: Any = None,
    scaled_weights: Sequence[str | tuple[str, slice]] | None = None,
    final_norm: str | Sequence[str] | None = None,
) -> Model:
    """Give the blocks of an existing model another ordering, in place, and return the model.

    The model's own code goes on running its sublayers. Its norms keep their keys and weights, and move to where the
    ordering puts a norm. First the model is rewired to the ordering that it has already, and must then give its old
    outputs. If it does not, or cannot be followed, this raises a `ValueError` and leaves the model as it was.
    A model on the meta device stays there, and is checked with random weights.

    Args:
        model: A model whose blocks take the tokens `[..., dim]` first, and return them alone or first in a tuple.
        ordering: A name such as `"post"`, `"pre"` or `"mhc"`, or anything else that `SublayerWrapper` takes.
        norm: A name such as `"rms"` or `"dyt"`, or anything else that `SublayerWrapper` takes. New norms of that kind
            then replace those on the stream and the final one. By default the model keeps its own.
        example: The arguments of one call, as a tuple or a dict. The text models of transformers need none.
        layers: The list of blocks, or its name, where they are not obvious. A name may hold `*`, and several stacks
            go into a list.
        scaled_weights: Needed under `deepnorm`: the value, output and feed-forward weights of a new model, which it
            makes smaller, or `[]` to keep trained ones. Give their names within a block. A name may hold `*`, or be
            paired with a slice of rows.
        final_norm: The name of a pre-LN model's final norm, which an ordering such as `post` bypasses. It is needed
            only where that is not obvious. Several go into a list, and `[]` keeps every norm after the blocks.

    Examples:
        >>> layer = nn.TransformerEncoderLayer(16, 2, batch_first=True)
        >>> model, x = nn.TransformerEncoder(layer, 3), torch.randn(2, 5, 16)
        >>> blocks.rewire(model, "mhc", example=(x,))(x).shape
        torch.Size([2, 5, 16])
    """
    _check_model(model)
    stand_ins = StandIns(model)
    run = runner(model, example, stand_ins)
    stacks = _found(model, run) if layers is None else finding.named(model, layers)
    installation = Installation(model)
    with installation.undo as undo:
        installation.prepare(stacks)
        before = tensors_in(run())
        trace = _traced(model, stacks, run)
        left = [] if layers is not None else [own for own in stacks if not any(map(trace.adds_to_its_input, own))]
        with finding.hinting(model, stacks):
            plans = [trace.plan(stack) for stack in stacks if stack not in left]
            if not plans:
                raise _nothing_found(trace, left)
            if inner := [own for own in left if trace.calls[own[0]] and finding.inner_lists(model, own)]:
                raise Refusal(
                    inner[0][0], "it adds no branch itself, and rewiring only the other lists would leave it out"
                )
        _check_own_ordering(model, plans, trace, run, before)

        for plan in plans:
            origin = Origin.of(plan, record.described(ordering), None if norm is None else record.described(norm))
            ends_in_a_norm = installation.install(origin, plan.placed(weights.FORMAT), ordering, norm)
            _end(installation, plan, origin, ends_in_a_norm, trace, final_norm)
            if any(wrapper.design is not None for wrapper in _wrappers(model, plan)):
                _check_no_layerdrop(installation, plan)
            for module in filter(is_pretrained, installation.around(_first_block([plan])).values()):
                installation.set(module, "name_or_path", "")  # PEFT would name that plain model as an adapter's base.
        with _as_a_refusal(_first_block(plans), "with the new ordering"):
            moved = distance(tensors_in(run()), before)
        factors = _initial_scales(model, plans, scaled_weights)
        installation.undo = undo.pop_all()
    for weight, own in factors.items():
        scale_once(weight, own)
    _summarise(plans, installation, f"{stand_ins.described()}, the outputs changed by {moved:.2g}", left)
    return model


def _end(
    installation: Installation, plan: Plan, origin: Origin, ends_in_a_norm: bool, trace: Trace, chosen: Any
) -> None:
    """The model applies its own final norm after the last block. It stays, unless the ordering has none or another."""
    is_wanted, last = ends_in_a_norm or not plan.needs_final_norm, list(plan.blocks)[-1]
    if is_wanted and origin.norm is None:
        installation.norms["kept"] += plan.final_norm is not None
        return
    norms = _final_norms(plan, trace, chosen)
    for own in norms:
        if isinstance(own, NormFunction) or own in trace.ahead:
            installation.take_over_call(own, last, origin, is_wanted)
        elif is_wanted:
            installation.replace(own, origin)
        else:
            installation.bypass(own)
    direct = [version.norm for version in trace.calls[last][0].result.children if isinstance(version.norm, str)]
    format1.note_unseen(installation, last, [own for own in norms if own not in direct])
    if shared := [trace.norms[own] for own in direct if own in norms and own in trace.ahead]:
        installation.set(installation.model.get_submodule(last), format1.SHARED_FINAL_NORMS, shared)


def _final_norms(plan: Plan, trace: Trace, chosen: Any) -> list[Norm]:
    last = list(plan.blocks)[-1]
    if chosen is not None:
        names: list[Norm] = [chosen] if isinstance(chosen, str) else list(chosen)
        if unknown := [name for name in names if name not in trace.norms]:
            raise ValueError(f"final_norm names {unknown[0]!r}, but the example ran no such norm module.")
        return names
    later = list(trace.calls[last][0].later_norms) if plan.needs_final_norm else []
    is_unnamed = isinstance(plan.final_norm, NormFunction) and UNNAMED in plan.final_norm.names
    if later and (plan.final_norm is None or is_unnamed):
        name = later[0]
        how = f"pass final_norm={name!r}" if isinstance(name, str) else "make it a module, and name that in final_norm="
        raise Refusal(
            last,
            f"the model's final norm has to give way, and {name} may be that. If it is, {how}. "
            "To keep every later norm, pass final_norm=[]",
        )
    return [] if plan.final_norm is None else [plan.final_norm]


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"rewire takes a torch.nn.Module, got {type(model).__name__}.")
    if any(isinstance(module, Rewiring) for module in model.modules()):
        raise ValueError("This model is rewired already. Keep a copy of the original for each ordering.")
    if any(hasattr(module, COMPILED) for module in model.modules()):
        raise ValueError("rewire follows the model's own code, so call it before torch.compile.")
    if any(hasattr(module, "active_adapters") and hasattr(module, "base_layer") for module in model.modules()):
        raise ValueError("PEFT would not save the parameters that rewire adds. Rewire before you add an adapter.")
    if any(getattr(getattr(module, "_hf_hook", None), "offload", False) for module in model.modules()):
        raise ValueError("rewire adds parameters to the blocks, so call it before you offload the model.")
    if any(hasattr(parameter, "placements") for parameter in model.parameters()):
        raise ValueError("rewire adds parameters to the blocks, so call it before you shard the model.")


@contextmanager
def _as_a_refusal(block: str, when: str) -> Iterator[None]:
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
    with _as_a_refusal(blocks[0] if blocks else "this model", "while its stream was followed"):
        return Trace(model, blocks, run)


def _nothing_found(trace: Trace, left: list[list[str]]) -> ValueError:
    if called := [block for stack in left for block in stack if trace.calls[block]]:
        reason = "it adds no branch to its first argument, or it first scales or mixes that argument"
        return Refusal(called[0], f"{reason}. If it is no block, pass layers=")
    return Refusal("this model", "the example ran no list of modules that each hold a norm. Pass the blocks as layers=")


def _check_no_layerdrop(installation: Installation, plan: Plan) -> None:
    """Skipping the first block raises an error anyway, but in the midst of training. This says so at once."""
    if any(getattr(module, "layerdrop", False) for module in installation.around(_first_block([plan])).values()):
        raise Refusal(
            _first_block([plan]), "LayerDrop may skip this block, which starts the design. Set layerdrop to 0"
        )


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
            with _as_a_refusal(_first_block([plan]), "as a check"):
                # The model lends a norm for every place, so the kind of new ones does not matter.
                trial.install(Origin.of(plan, ""), plan.placed(weights.FORMAT), plan.own_ordering, "rms")
        for name in blocks:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name)))
        try:
            after = tensors_in(run())
        except Exception as error:
            with _as_a_refusal(next((name for name in blocks if name not in outputs), blocks[-1]), "as a check"):
                raise error
    expected: Any = {name: trace.calls[name][0].output for name in blocks}
    tolerance = max(1e-4, *(8 * torch.finfo(output.dtype).eps for output in outputs.values()))
    distances = [(name, distance([outputs[name]], [expected[name]])) for name in blocks]
    for name, moved in *distances, (blocks[-1], distance(after, before)):
        if math.isnan(moved):
            raise Refusal(name, "the example gives numbers that are not finite, so the result cannot be checked")
        if moved > tolerance:
            raise Refusal(name, f"rewired to its own ordering, the output differs from the old one by {moved:.2g}")


def _wrappers(model: nn.Module, plan: Plan) -> list[SublayerWrapper]:
    modules = (module for name in plan.blocks for module in model.get_submodule(name).modules())
    return [module for module in modules if isinstance(module, SublayerWrapper)]


def _first_block(plans: list[Plan]) -> str:
    return next(iter(plans[0].blocks))


def _initial_scales(model: nn.Module, plans: list[Plan], scaled_weights: Any) -> dict[Tensor, list[float]]:
    if scaled_weights is None:
        if any(wrapper.ordering.init_scale != 1 for plan in plans for wrapper in _wrappers(model, plan)):
            raise ValueError(
                "This ordering wants smaller initial weights. For a new model, name its value, output and "
                "feed-forward weights in scaled_weights=. To keep the weights as they are, pass scaled_weights=[]."
            )
        return {}
    blocks: list[tuple[str, nn.Module, float]] = []
    for name in (name for plan in plans for name in plan.blocks):
        block = model.get_submodule(name)
        scales = {module.ordering.init_scale for module in block.modules() if isinstance(module, SublayerWrapper)}
        if len(scales) > 1:
            raise Refusal(name, "scaled_weights needs one init_scale for all the steps of a block")
        own = nn.ModuleDict({key: child for key, child in block.named_children() if key != "rewiring"})
        blocks.append(("block", own, scales.pop()))
    factors = row_factors(blocks, {"block": scaled_weights})
    if any(weight.is_meta for weight in factors):
        raise ValueError(
            "Weights on the meta device cannot be scaled. Pass scaled_weights=[], and have your initialiser multiply "
            f"the value, output and feed-forward weights by {blocks[0][2]:.6g}."
        )
    return factors


def _summarise(plans: list[Plan], installation: Installation, change: str, left: list[list[str]]) -> None:
    kinds = {"norm_in": "pre-LN", "norm_branch": "branch-norm", "norm_out": "post-LN"}
    found = []
    for plan in plans:
        sources = " and ".join(dict.fromkeys(kinds[place] for step in plan.steps for place in step.norms))
        found.append(
            f"{len(plan.steps)} {sources} steps in {len(plan.blocks)} blocks, starting at {_first_block([plan])}"
        )
    norms = installation.norms
    sentences = [
        f"rewire found {', and '.join(found)}.",
        f"It kept {norms['kept']} norms in place, moved {norms['moved']}, added {norms['added']}, and left "
        f"{norms['frozen']} unused and frozen.",
        f"On the example{change} times their size.",
    ]
    sentences += [f"It left the list from {own[0]} alone, which added no branch." for own in left]
    log.log(logging.WARNING if left else logging.INFO, " ".join(sentences))

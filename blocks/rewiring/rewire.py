"""`blocks.rewire`: trace one call, check that the wiring is understood, and then install the ordering."""

import logging
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeVar

from torch import Tensor, nn

from ..design import NormLike, OrderingLike
from ..private import COMPILED
from ..residual import SublayerWrapper
from ..scaling import row_factors, scale_once
from . import record, saving
from .example import distance, runner, tensors_in
from .installing import Installation
from .norm_functions import UNNAMED, Norm, NormFunction
from .plan import Origin, Plan, Refusal
from .planning import as_a_refusal, planned
from .running import Rewiring
from .stand_ins import StandIns
from .tracing import Trace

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
    check_model(model)
    rewire_by(Installation(model), ordering, norm, example, layers, scaled_weights, final_norm)
    return model


def rewire_by(
    installation: Installation,
    ordering: OrderingLike,
    norm: NormLike | None,
    example: Any,
    layers: Any,
    scaled_weights: Any,
    final_norm: Any,
) -> None:
    model = installation.model
    stand_ins = StandIns(model)
    run = runner(model, example, stand_ins)
    with installation.undo as undo:
        trace, plans, left, before = planned(installation, layers, run)
        for plan in plans:
            origin = Origin.of(plan, record.described(ordering), None if norm is None else record.described(norm))
            ends_in_a_norm = installation.install(origin, plan.placed(), ordering, norm)
            bypassed = _end(installation, plan, origin, ends_in_a_norm, trace, final_norm)
            for name in plan.blocks:
                model.get_submodule(f"{name}.rewiring").bypassed = bypassed  # type: ignore[assignment]
            has_a_design = any(wrapper.design is not None for wrapper in _wrappers(model, plan))
            if has_a_design and any(getattr(own, "layerdrop", 0) for own, _ in installation.around(plan.first_block)):
                reason = "LayerDrop may skip this block, which starts the design. Set layerdrop to 0"
                raise Refusal(plan.first_block, reason)
        with as_a_refusal(plans[0].first_block, "with the new ordering"):
            moved = distance(tensors_in(run()), before)
        factors = _initial_scales(model, plans, scaled_weights)
        installation.undo = undo.pop_all()
    for weight, own in factors.items():
        scale_once(weight, own)
    saving.forget_source(model)
    _summarise(plans, installation, f"{stand_ins.described()}, the outputs changed by {moved:.2g}", left)


def _end(
    installation: Installation, plan: Plan, origin: Origin, ends_in_a_norm: bool, trace: Trace, chosen: Any
) -> int:
    """The model's own final norm stays, unless the ordering has none or another. Return how many are bypassed."""
    is_wanted, last = ends_in_a_norm or not plan.needs_final_norm, list(plan.blocks)[-1]
    if is_wanted and origin.norm is None:
        installation.norms["kept"] += plan.final_norm is not None
        return 0
    norms = _final_norms(plan, trace, chosen)
    for own in norms:
        at, function = (last, own) if isinstance(own, NormFunction) or own in trace.ahead else (own, None)
        installation.end(at, function, origin if is_wanted else None)
    return 0 if is_wanted else len(norms)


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


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"rewire takes a torch.nn.Module, got {type(model).__name__}.")
    if "transformers" in saving.libraries_of(model.modules()) and (own := version("transformers")).startswith("4."):
        raise ValueError(f"transformers {own} could not load a rewired model that it has saved. Install version 5.")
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


def _wrappers(model: nn.Module, plan: Plan) -> list[SublayerWrapper]:
    modules = (module for name in plan.blocks for module in model.get_submodule(name).modules())
    return [module for module in modules if isinstance(module, SublayerWrapper)]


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
            raise Refusal(name, "scaled_weights needs one init_scale for all the sublayers of a block")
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
        where = f"in {len(plan.blocks)} blocks, starting at {plan.first_block}"
        found.append(f"{len(plan.steps)} {sources} residual connections {where}")
    norms = installation.norms
    sentences = [
        f"rewire found {', and '.join(found)}.",
        f"It kept {norms['kept']} norms in place, moved {norms['moved']}, added {norms['added']}, and left "
        f"{norms['frozen']} unused and frozen.",
        f"On the example{change} times their size.",
    ]
    sentences += [f"It left the list from {own[0]} alone, which added no branch." for own in left]
    log.log(logging.WARNING if left else logging.INFO, " ".join(sentences))

"""All that is needed only to read older rewired models: their folders, adapters, state dicts and pickles.

Format 1 had other rules. It counted a second norm of a step as part of the sublayer, normalized a branch after the
model's own scales, left a design's end unscaled, and went on applying a final norm that reads only some tokens. Its
weights have no wiring tensor.

Under the rules of format 2, a design had a norm before every sublayer, even in a model that had it on the branch.
In its folders and adapters, one weight of each stack is *locked*: it has a further axis of size 1.
"""

import copy
import functools
import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..design import NormLike, OrderingLike
from ..orderings import Ordering
from ..private import hooks_after, hooks_before, modules_in
from ..residual import NAMED
from ..rewiring import configs, hooks, saving, wiring
from ..rewiring.example import runner
from ..rewiring.installing import Installation
from ..rewiring.loading import Loading
from ..rewiring.norm_functions import NormFunction, parameter_names
from ..rewiring.plan import SCALES, Origin, Placed, Plan, Step
from ..rewiring.planning import planned
from ..rewiring.record import BASE, RECORD, Stack, base_prefix, described, live_modules, ordering_from, stacks_in
from ..rewiring.rewire import Model, check_model, rewire_by
from ..rewiring.running import Rewiring
from ..rewiring.stand_ins import StandIns
from ..subclasses import own_class

KEY = f"rewiring.{wiring.KEY}"
ADVICE = (
    "If these weights come from a model that an earlier version rewired, pass a model that is not rewired yet to "
    "blocks.legacy.load_rewired(model, ordering, state_dict). For an adapter or a distributed checkpoint of 0.3.0, "
    "call blocks.legacy.rewire_as_in_0_3 in the place of rewire"
)


def load_rewired(
    model: Model,
    ordering: OrderingLike,
    state_dict: Mapping[str, Tensor],
    *,
    norm: NormLike | None = None,
    example: Any = None,
    layers: Any = None,
    final_norm: Any = None,
) -> Model:
    """Rewire a plain model as the version did that saved the state dict, load that, and return the model.

    The other arguments are as in `rewire`.
    """
    check_model(model)
    state: Any = copy.copy(state_dict)
    stored = next((wiring.decoded(own) for key, own in state.items() if key.endswith(KEY)), None)
    installation = _Older(model, rules=stored["format"] if stored else 1)
    try:
        if installation.rules == 1:
            _rewire_as_at_first(installation, ordering, example, layers)
            for name, block in _blocks(model).items():
                state.setdefault(f"{name}.{KEY}", wiring.wiring_of(block.rewiring))
        else:
            rewire_by(installation, ordering, norm, example, layers, [], final_norm)
        model.load_state_dict(state)
    except BaseException:
        installation.undo.close()
        raise
    saving.forget_source(model)
    return model


def rewire_as_in_0_3(
    model: Model,
    ordering: OrderingLike,
    *,
    norm: NormLike | None = None,
    example: Any = None,
    layers: Any = None,
    final_norm: Any = None,
) -> Model:
    """`rewire` by the rules of version 0.3.0, for an adapter or a distributed checkpoint from then."""
    check_model(model)
    rewire_by(_Older(model, rules=2), ordering, norm, example, layers, [], final_norm)
    return model


class _Older(Installation):
    def __init__(self, model: nn.Module, rules: int) -> None:
        super().__init__(model)
        self.rules = rules

    def install(self, origin: Origin, blocks: list[Placed], *others: Any) -> bool:
        return super().install(origin, [replace(own, format=self.rules) for own in blocks], *others)


def _rewire_as_at_first(installation: Installation, ordering: OrderingLike, example: Any, layers: Any) -> None:
    model = installation.model
    trace, plans, _, _ = planned(installation, layers, runner(model, example, StandIns(model)))
    for plan in plans:
        blocks = [replace(own, steps=tuple(map(_older, own.steps))) for own in plan.placed()]
        ends_in_a_norm = installation.install(Origin.of(plan, described(ordering)), blocks, ordering)
        found = {own.norm for own in trace.calls[blocks[-1].name][0].result.children if isinstance(own.norm, str)}
        if len(found) == 1 and plan.needs_final_norm and not ends_in_a_norm:
            installation.end(found.pop(), None, None)


def _older(step: Step) -> Step:
    old = replace(step, norm_branch=None) if isinstance(step.norm_branch, NormFunction) else step.with_one_norm()
    return replace(old, source=None, tail="") if old != step or step.tail == SCALES else step


def _blocks(model: nn.Module) -> dict[str, Any]:
    return {name: own for name, own in live_modules(model).items() if isinstance(own, hooks.Rewired)}


class FirstRewiring(Rewiring):
    """PEFT demands every key of this module's own state dict, and an adapter of format 1 has no wiring."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not prefix:
            del destination[wiring.KEY]


def wire_as_before(rewiring: Rewiring) -> None:
    if rewiring.format == 1:
        rewiring.__class__, rewiring.end_scale = FirstRewiring, 1.0


# State dicts and adapters.
class _MissingWiring(str):
    """It is the key itself, but the error of a strict load shows it with our advice."""

    def __format__(self, specification: str) -> str:
        return f"{self!s} (Load a plain model's weights before you rewire, or pass strict=False. {ADVICE})"


def before_loading(block: Any, state: dict[str, Any], prefix: str, missing: list[str], errors: list[str]) -> None:
    for name, parameter in block.named_parameters():
        if getattr(state.get(prefix + name), "shape", None) == (1, *parameter.shape):
            state[prefix + name] = state[prefix + name][0]
    key, is_bare = prefix + KEY, isinstance(block.rewiring, Rewiring)
    if key not in state and is_bare and not any(isinstance(own, _MissingWiring) for own in missing):
        missing.append(_MissingWiring(key))
        state[key] = wiring.wiring_of(block.rewiring)
    if not is_bare:  # PEFT stands around it, and has not moved this key of an older adapter.
        wiring.check(block.rewiring, state.get(key), errors)
    stored = next((own for name, own in state.items() if name.startswith(prefix) and name.endswith(".wiring")), None)
    is_older = (wiring.decoded(stored) or {}).get("format", wiring.RULES) < block.rewiring.format
    if is_older and wiring.difference(block.rewiring, stored) and ADVICE not in errors:
        errors.append(ADVICE)


def load_adapter(model: Any, peft_model_id: Any = None, *args: Any, **options: Any) -> Any:
    """transformers' own goes past `load_state_dict`, where a block would unlock its weights."""
    if peft_model_id is not None and options.get("adapter_state_dict") is None:
        from peft import load_peft_weights

        state = load_peft_weights(str(peft_model_id), "cpu", **options.get("adapter_kwargs") or {})
        for name, block in _blocks(model).items():
            block.rewiring.check(state.get(f"base_model.model.{name}.{KEY}"))
        options["adapter_state_dict"] = {
            key: own[0] if ".lora_A." in key and own.dim() == 3 and len(own) == 1 else own for key, own in state.items()
        }
    return type(model).load_adapter(model, peft_model_id, *args, **options)


# Folders.
def _plans(record: dict[str, Any]) -> list[Plan]:
    return [
        Plan(own["dim"], {name: tuple(map(Step.from_json, steps)) for name, steps in own["blocks"]}, own["final_norm"])
        for own in record["stacks"]
    ]


def _first_stacks(record: dict[str, Any]) -> list[Stack]:
    ordering = json.dumps({key: value for key, value in record["ordering"].items() if key != "terms"})
    return [(Origin.of(plan, ordering), [replace(own, format=1) for own in plan.placed()]) for plan in _plans(record)]


class OlderLoading(Loading):
    def __init__(
        self, record: dict[str, Any], ordering: OrderingLike | None, norm: NormLike | None, folder: Any
    ) -> None:
        self.is_first, self.given = record.get("format") == 1, ordering
        super().__init__({"lengths": {}} | record, ordering, norm, folder)

    def _stacks(self) -> list[Stack]:
        return _first_stacks(self.record) if self.is_first else stacks_in(self.record)

    def _install(self, stacks: list[Stack]) -> None:
        if self.is_first and len(stacks) < len(self.stacks):  # Its weights could not show a stack that is left plain.
            raise self._other_class("it lacks one of the stacks")
        super()._install(stacks)

    def _ends(self, end_in_a_norm: list[bool]) -> list[dict[str, Any]]:
        names = self.record.get("bypassed", [])
        if self.is_first:
            pairs = zip(_plans(self.record), end_in_a_norm, strict=True)
            names = [plan.final_norm for plan, wanted in pairs if plan.needs_final_norm and not wanted]
        bypassed = [{"at": name, "function": None, "is_replaced": False} for name in names if name]
        return bypassed + self.record.get("ends", [])

    def _rewire(self, model: Any) -> None:
        super()._rewire(model)
        self.locked = _locked_keys(model) if self.record.get("is_locked", not self.is_first) else []
        for key in self.locked:
            _reshape(model, key, lambda weight: weight[None])
        if saving.is_pretrained(model):
            model.load_adapter = functools.partial(load_adapter, model)

    def _check(self, model: Any, info: dict[str, Any]) -> None:
        if self.is_first:
            self._check_ordering([block.rewiring for block in _blocks(model).values()])
            for block in _blocks(model).values():
                block.rewiring.wiring.zero_()  # The folder has none, so it is empty memory.
            kept = [key for key in info["missing_keys"] if not key.endswith(f".{wiring.KEY}")]
            info["missing_keys"] = type(info["missing_keys"])(kept)
        unexpected = [key for key in info["unexpected_keys"] if self.is_first and not key.endswith(KEY)]
        super()._check(model, info | {"missing_keys": [*info["missing_keys"], *unexpected]})
        if wrong := {*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])} & set(self.locked):
            raise ValueError(f"The weights in {self.folder} do not fit its config. One that differs is {min(wrong)}.")
        for key in self.locked:
            _reshape(model, key, lambda weight: weight[0])

    def _check_ordering(self, rewirings: list[Any]) -> None:
        stored, found = self.record["ordering"], [wrapper.ordering for own in rewirings for wrapper in own.wrappers]
        if "terms" in stored:
            is_same = [Ordering(**terms) for terms in stored["terms"]] == found
        else:
            ours, given = ordering_from(json.dumps(stored)), self.given
            is_same = given is None or NAMED.get(given, given) == NAMED.get(ours, ours)  # type: ignore[arg-type]
        if not is_same:
            raise wiring.OtherWiring(f"that is {stored.get('own', stored)}.")


def _locked_keys(model: nn.Module) -> list[str]:
    """In each list of blocks, the first weight of a norm, or else the first of the fewest axes."""
    keys: dict[str, str] = {}
    for name, block in _blocks(model).items():
        norms = [norm for step in block.rewiring.steps for own in step.norms.values() for norm in own]
        axes = {key: own.dim() for key, own in block.named_parameters() if not key.startswith("rewiring.")}
        of_norms = [key for norm in norms for key in parameter_names(block, norm)]
        for key in of_norms or sorted(axes, key=axes.__getitem__):
            keys.setdefault(name.rpartition(".")[0], f"{name}.{key}")
    return list(keys.values())


def _reshape(model: nn.Module, key: str, change: Callable[[Tensor], Tensor]) -> None:
    path, _, name = key.rpartition(".")
    module, parameter = model.get_submodule(path), model.get_parameter(key)
    hook: Any = getattr(module, "_hf_hook", None)
    if (offloaded := getattr(hook, "weights_map", None)) is not None:  # accelerate keeps the weight on disk.
        hook.weights_map = {own: offloaded[own] for own, _ in module.named_parameters(recurse=False)}
        hook.weights_map[name] = change(offloaded[name])
    setattr(module, name, nn.Parameter(change(parameter.detach()), parameter.requires_grad))


# Pickles.
def retired_hook(*_: Any) -> None:
    """Stands for each hook that once made a block's norm stand aside, until `upgrade_block` has removed it."""


def upgrade_block(block: Any) -> None:
    for name in "_final_norms_of_format_1", "_shared_final_norms_of_format_1":
        vars(block).pop(name, None)
    children = {name: own for name, own in modules_in(block).items() if own is not None and name != "rewiring"}
    for name, module in [pair for key, own in children.items() for pair in own.named_modules(prefix=key)]:
        is_a_norm = False
        for own in hooks_before(module), hooks_after(module):
            for key, hook in list(own.items()):
                if getattr(hook, "func", None) is unwrapped_hook:
                    own[key] = hook.args[0]
                elif getattr(hook, "func", hook) is retired_hook:
                    is_a_norm = True
                    del own[key]
                elif isinstance(hook, hooks.AtBranch) and block.rewiring.steps[hook.number].norm_branch:
                    del own[key]
        if is_a_norm:
            hooks.set_aside(block, name, None)
            module._name_in_block = next((own for own in _norms_of(block) if f"{name}.".startswith(f"{own}.")), name)


def _norms_of(block: Any) -> list[str]:
    return [str(norm) for step in block.rewiring.steps for norm in (*step.norms_in, step.norm_out)]


def unwrapped_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    """Format 2 put a function around each hook of the user's on a norm."""
    return hook(*arguments)


def upgrade_rewiring(rewiring: Any) -> None:
    if not hasattr(rewiring, "end_scale"):
        rewiring.format, rewiring.origin, rewiring.layer = 1, None, None
        design = rewiring.wrapper_of(rewiring.names[0]).design
        knows = design is None or hasattr(design, "is_first")
        rewiring.continues_a_state = not getattr(design, "is_first", True) if knows else None
    wire_as_before(rewiring)
    device = rewiring.wiring.device if hasattr(rewiring, wiring.KEY) else None
    rewiring.register_buffer(wiring.KEY, torch.zeros(wiring.SIZE, dtype=torch.float32, device=device))
    rewiring.libraries = [saving.wrapped(library) for library in saving.MODELS if library in sys.modules]


def find_origins(model: nn.Module, name: str, rewiring: Any) -> None:
    """A pickled block of format 1 did not know how it was rewired. Its model's config did."""
    for owner in model.modules():
        config, blocks = vars(owner).get("config"), _blocks(owner)
        for origin, stack in _first_stacks(getattr(config, RECORD)) if hasattr(config, RECORD) else []:
            for placed in stack:
                block = blocks.get(placed.name.replace(BASE, base_prefix(owner), 1))
                if block is not None and block.rewiring.origin is None:
                    block.rewiring.origin, block.rewiring.layer = origin, placed.layer
    if rewiring.origin is None:
        raise ValueError(f"{name} does not know how it was rewired. {ADVICE}.")
    for config in [own.config for own in model.modules() if hasattr(vars(own).get("config"), RECORD)]:
        vars(config).pop(RECORD, None)
        configs.set_class(config, own_class(config))

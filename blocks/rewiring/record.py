"""The record in a saved model's config.json, from which its blocks are rewired again. It names no code."""

import dataclasses
import json
import re
from typing import Any

from torch import nn

from ..norms import DyT
from ..orderings import Ordering
from ..private import CHECKPOINTED, COMPILED, SHARDED, hooks_after, hooks_before
from ..residual import name_of
from ..streams import DESIGNS
from . import hooks
from .ending import NewEnd
from .norm_functions import renamed
from .plan import Origin, Placed, Step

FORMAT = 3
RECORD = "addnorm_rewiring"
"""Its key in config.json."""
BASE = "base_model."
"""A name starts with this if it lies in the model without its head, so that the folder loads under another head too."""
OPTIONS = {kind.__name__: kind for kind in (Ordering, DyT, *map(type, DESIGNS.values()))}
Stack = tuple[Origin, list[Placed]]


def described(ordering: Any) -> str:
    """Our orderings and norms are stored whole. A user's own has only its name, and the weights tell a wrong one."""
    if isinstance(ordering, str):
        return json.dumps({"name": ordering})
    if type(ordering) not in OPTIONS.values():
        return json.dumps({"own": name_of(ordering)})
    values = {field.name: (getattr(ordering, field.name), field.default) for field in dataclasses.fields(ordering)}
    changed = {name: value for name, (value, default) in values.items() if value != default}
    return json.dumps({"class": type(ordering).__name__, "options": changed}, default=lambda number: number.item())


def ordering_from(description: str) -> Any:
    """None for a user's own."""
    stored = json.loads(description)
    if "own" in stored:
        return None
    return str(stored["name"]) if "name" in stored else OPTIONS[stored["class"]](**stored["options"])


def live_modules(model: nn.Module) -> dict[str, Any]:
    """By the names that their weights have, without the modules that compiling and checkpointing put around them."""
    wrappers = rf"({COMPILED}|{CHECKPOINTED}|{SHARDED})(\.|$)"
    return {re.sub(wrappers, "", name).rstrip("."): module for name, module in model.named_modules()}


def base_prefix(model: Any) -> str:
    return f"{model.base_model_prefix}." if getattr(model, "base_model", model) is not model else ""


def record_of(model: nn.Module) -> dict[str, Any] | None:
    """What the model's modules are now, or None if none of them is rewired."""
    modules, base = live_modules(model), base_prefix(model)
    stacks: dict[tuple[str, Origin], list[Any]] = {}

    def stored(name: str) -> str:
        return BASE + name.removeprefix(base) if name.startswith(base) else name

    for name, module in modules.items():
        if isinstance(module, hooks.Rewired):
            own = module.rewiring
            if own.origin is None:
                from ..legacy.rewired import find_origins

                find_origins(model, name, own)
            placed = Placed(stored(name), own.layer, own.steps, own.format, own.bypassed)
            stacks.setdefault((name.rpartition(".")[0], own.origin), []).append(dataclasses.asdict(placed))
    origins, ends = [origin for _, origin in stacks], []
    for name, module in modules.items():
        for hook in hooks_before(module).values():
            if getattr(hook, "func", None) is hooks.check_end:
                hook(module, ())
        for end in hooks_after(module).values():
            if isinstance(end, NewEnd) and (end.name is None or end.origin in origins):
                function = end.function and renamed(end.function, stored)
                stack = origins.index(end.origin) if end.origin in origins else None
                ends.append({"at": stored(name), "function": function, "is_replaced": bool(end.name), "stack": stack})
    lengths = {stored(path): len(modules[path]) for path, _ in stacks if isinstance(modules[path], nn.ModuleList)}
    listed = [dataclasses.asdict(origin) | {"blocks": blocks} for (_, origin), blocks in stacks.items()]
    return {"format": FORMAT, "stacks": listed, "ends": ends, "lengths": lengths} if stacks else None


def stacks_in(record: dict[str, Any]) -> list[Stack]:
    stacks = []
    for stack in record["stacks"]:
        fields = {name: value for name, value in stack.items() if name != "blocks"}
        blocks = [Placed(**own | {"steps": tuple(map(Step.from_json, own["steps"]))}) for own in stack["blocks"]]
        stacks.append((dataclasses.replace(Origin(**fields), sublayers=tuple(fields["sublayers"])), blocks))
    return stacks

"""What a rewired model of transformers needs: an example, tokens as its hidden states, and a folder that records it.

transformers is imported only by `from_pretrained`. Elsewhere a model cannot be one of theirs unless it is loaded.
"""

import copy
import dataclasses
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...design import Design, OrderingLike
from ...orderings import Ordering
from ...residual import SublayerWrapper
from ...streams import DESIGNS
from ..subclasses import namesake, subclass
from .installing import Installation
from .plan import Plan

FORMAT = 1
RECORD = "addnorm_rewiring"
"""The key in config.json."""
OPTIONS = {kind.__name__: kind for kind in (Ordering, *map(type, DESIGNS.values()))}
FILE_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def _is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def example_for(model: Any) -> dict[str, Tensor] | None:
    """Seven tokens, so that no axis has the size of a design's four streams."""
    if not _is_pretrained(model) or model.main_input_name != "input_ids":
        return None
    weight = model.get_input_embeddings().weight
    ids = torch.arange(5, 19, device=weight.device).view(2, 7) % len(weight)
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {})


class RefusesPlainLoading:
    """Mixed into a config's class. Loading checks this key, whichever of its classes loads the folder."""

    def to_diff_dict(self) -> dict[str, Any]:
        advice = "this model is rewired, so load it with blocks.from_pretrained(ModelClass, folder)"
        return super().to_diff_dict() | {"transformers_weights": advice}  # type: ignore[misc]


def adapt(installation: Installation, plans: list[Plan], ordering: OrderingLike) -> None:
    """Record the plans in the config of each outermost model of transformers, and mend its hidden states."""
    left = list(plans)
    for name, module in list(installation.model.named_modules()):
        prefix = f"{name}." if name else ""
        own = [plan for plan in plans if all(block.startswith(prefix) for block in plan.blocks)]
        if not (own and _is_pretrained(module)):
            continue
        if any(isinstance(part, Design) for part in module.modules()):
            installation.undo.enter_context(module.register_forward_hook(_with_summaries))
        if own := [plan for plan in own if plan in left]:
            left = [plan for plan in left if plan not in own]
            _record(installation, module, [plan.renamed(prefix, "") for plan in own], ordering)
    for plan in left:  # Only a part of such a model may have been passed. Then its folder must not load at all.
        for module in installation.model.get_submodule(next(iter(plan.blocks))).modules():
            if hasattr(config := getattr(module, "config", None), "to_diff_dict"):
                _refuse_plain_loading(installation, config)


def _record(installation: Installation, model: Any, plans: list[Plan], ordering: OrderingLike) -> None:
    # Another model may have been built from the same config. But a base model has to share it with its owner.
    if model.base_model is not model or hasattr(model.config, RECORD):
        shared, own = model.config, copy.copy(model.config)
        for module in model.modules():
            if vars(module).get("config") is shared:
                installation.set(module, "config", own)
    # Names start from `base_model`, so that the folder loads under another head too.
    base = "" if model.base_model is model else f"{model.base_model_prefix}."
    stacks = [plan.renamed(base, "base_model.").to_json() for plan in plans]
    record = {"format": FORMAT, "ordering": _described(ordering, model), "stacks": stacks}
    installation.set(model.config, RECORD, record)
    _refuse_plain_loading(installation, model.config)


def _refuse_plain_loading(installation: Installation, config: Any) -> None:
    if not isinstance(config, RefusesPlainLoading):
        original: Any = type(config)
        installation.set(config, "__class__", subclass(original, RefusesPlainLoading))


def _described(ordering: Any, model: nn.Module) -> dict[str, Any]:
    """Ours are stored whole. Of a user's own, the name helps the reader, and the terms tell a wrong one at loading."""
    if isinstance(ordering, str):
        return {"name": ordering}
    if type(ordering) in OPTIONS.values():
        return {"class": type(ordering).__name__, "options": _fields(ordering)}
    named = getattr(ordering, "func", ordering)
    terms = [_fields(module.ordering) for module in model.modules() if isinstance(module, SublayerWrapper)]
    return {"own": getattr(named, "__name__", type(named).__name__), "terms": terms}


def _fields(options: Any) -> dict[str, Any]:
    """Those that differ from their defaults, as plain numbers."""
    values = {field.name: (getattr(options, field.name), field.default) for field in dataclasses.fields(options)}
    changed = {name: value for name, (value, default) in values.items() if value != default}
    return {name: value.item() if hasattr(value, "item") else value for name, value in changed.items()}


def _with_summaries(model: nn.Module, args: Any, output: Any) -> Any:
    """transformers collects what each block returns, which under a design is the state."""
    if isinstance(output, Mapping):
        for key, value in list(output.items()):
            if type(value) is tuple:
                output[key] = _with_summaries(model, args, value)  # type: ignore[index]
    if type(output) is tuple:
        return tuple([_with_summaries(model, args, item) for item in output])
    return output.state_of.summary(output) if hasattr(output, "state_of") else output


def from_pretrained(
    model_class: Any, folder: str | os.PathLike[str], *, ordering: OrderingLike | None = None, **options: Any
) -> Any:
    """Load a rewired model of transformers from the folder that its `save_pretrained` wrote.

    The folder records the ordering and the wiring, so no example is needed. No code that the record names is run.

    Args:
        model_class: A class of transformers, such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
        folder: A local folder, or a name on the Hugging Face hub.
        ordering: Your own function or `Design` again, if the model was rewired to one.
        **options: Passed on to transformers' `from_pretrained`, such as `dtype`.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, vocab_size=100)
        >>> blocks.rewire(LlamaForCausalLM(config), "mhc").save_pretrained("rewired")
        >>> model = blocks.from_pretrained(LlamaForCausalLM, "rewired")
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 100])
    """
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, **{k: options[k] for k in FILE_OPTIONS if k in options})
    record = getattr(config, RECORD, None)
    plans, ordering = _read(record, ordering, folder)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            trust = {name: options[name] for name in ["trust_remote_code"] if name in options}
            model_class = type(model_class.from_config(config, **trust))
    installations: list[Installation] = []

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        """transformers then loads the weights of the new modules with all the others."""
        self.__class__ = model_class
        model_class.__init__(self, *args, **kwargs)
        installations.append(installation := Installation(self))
        base = "" if self.base_model is self else f"{self.base_model_prefix}."
        own = [plan.renamed("base_model.", base) for plan in plans]
        try:
            installation.prepare([list(plan.blocks) for plan in own])
            for plan in own:
                installation.install(plan, ordering)
        except AttributeError as error:
            raise ValueError(f"{folder} records a wiring that {model_class.__name__} does not have: {error}") from None
        adapt(installation, own, ordering)

    rewiring_class = namesake(model_class, (model_class,), {"__init__": __init__}, type(model_class))
    wants_info = options.pop("output_loading_info", False)
    if "config" in options:
        raise TypeError("The folder's own config records the wiring. Pass changes to it as keywords, not as config=.")
    model, info = rewiring_class.from_pretrained(folder, transformers_weights=None, output_loading_info=True, **options)
    _check_loaded(model, info, record, folder)
    for norm in installations[-1].unused:  # Loading has replaced their parameters.
        norm.requires_grad_(False)
    return (model, info) if wants_info else model


def _read(record: Any, given: OrderingLike | None, folder: Any) -> tuple[list[Plan], Any]:
    if record is None:
        raise ValueError(
            f"{folder} records no rewiring. Load a plain model with transformers, and pass rewire the same model that "
            "you save, not a part of it."
        )
    try:
        if record["format"] > FORMAT:
            raise ValueError(f"{folder} has format {record['format']}, from a newer addnorm. Upgrade to load it.")
        plans, stored = [Plan.from_json(stack) for stack in record["stacks"]], record["ordering"]
        if given is not None:
            return plans, given
        if "own" in stored:
            raise ValueError(f"{folder} was rewired to your own ordering, {stored['own']}. Pass it again as ordering=.")
        return plans, str(stored["name"]) if "name" in stored else OPTIONS[stored["class"]](**stored["options"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{RECORD} in the config.json of {folder} is damaged: {error!r}.") from None


def _check_loaded(model: Any, info: dict[str, Any], record: Any, folder: Any) -> None:
    stored, found = (_comparable(own["ordering"]) for own in (record, getattr(model.config, RECORD)))
    keys = [*info["missing_keys"], *info["unexpected_keys"], *(entry[0] for entry in info["mismatched_keys"])]
    if wrong := sorted(key for key in keys if ".rewiring." in key):
        raise ValueError(f"The weights in {folder} do not fit this ordering. The first that differs is {wrong[0]}.")
    if stored != found:
        raise ValueError(f"ordering= is not the one that {folder} was rewired to, which is {_brief(record)}.")


def _comparable(described: dict[str, Any]) -> Any:
    """A user's ordering may have been renamed, and a design's name stands for its default options."""
    if described.get("name") in DESIGNS:
        return {"class": type(DESIGNS[described["name"]]).__name__, "options": {}}
    return {key: value for key, value in described.items() if key != "own"}


def _brief(record: Any) -> str:
    described = record["ordering"]
    return described.get("name") or described.get("own") or f"{described['class']} with {described['options']}"

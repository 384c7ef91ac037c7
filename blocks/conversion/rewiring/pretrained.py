"""`blocks.from_pretrained`: builds a model of transformers or diffusers, rewires it by its record, and loads it."""

import copy
import functools
import importlib
import json
import os
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...design import NormLike, OrderingLike
from ...legacy import rewired as format1
from ...subclasses import namesake
from . import saving, weights
from .hooks import Rewired
from .installing import Installation
from .norm_functions import norm_from_json, renamed
from .plan import Origin
from .record import BASE, RECORD, Stack, base_prefix, ordering_from, stacks_in

FILE_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"


def from_pretrained(
    model_class: Any,
    folder: str | os.PathLike[str],
    *,
    ordering: OrderingLike | None = None,
    norm: NormLike | None = None,
    **options: Any,
) -> Any:
    """Load a rewired model of transformers or diffusers from the folder that its `save_pretrained` wrote.

    The folder records the ordering and the wiring, so no example is needed. No code in the folder is run, unless the
    model's own family has some and you pass `trust_remote_code=True`.

    Args:
        model_class: A class of those libraries, such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
        folder: A local folder, or a name on the Hugging Face hub.
        ordering: Your own function or `Design` again, if the model was rewired to one.
        norm: Your own norm again, if you passed one to `rewire`.
        **options: Passed on to the library's `from_pretrained`, such as `dtype`.

    Examples:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=2, vocab_size=100)
        >>> blocks.rewire(LlamaForCausalLM(config), "mhc").save_pretrained("rewired")
        >>> model = blocks.from_pretrained(LlamaForCausalLM, "rewired")
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 100])
    """
    where = {name: options[name] for name in FILE_OPTIONS if name in options}
    wants_info = options.pop("output_loading_info", False)
    if hasattr(model_class, "load_config"):  # diffusers
        stored = model_class.load_config(folder, **where)
        record = _checked(stored.get(RECORD), folder)
        if not issubclass(model_class, nn.Module):  # Its AutoModel.
            model_class = getattr(importlib.import_module("diffusers"), stored["_class_name"])
    else:
        model_class, record, options = _for_transformers(model_class, folder, where, options)
    loading = Loading(record, ordering, norm, folder)
    try:
        model, info = loading.rewiring_class(model_class).from_pretrained(folder, output_loading_info=True, **options)
    except RuntimeError as error:
        if "mismatch" not in str(error):
            raise
        raise ValueError(
            f"The weights in {folder} do not fit this ordering, or {model_class.__name__}. If that is a part of the "
            "saved model, load the whole and take the part from it. If you wrote them yourself, use load_state_dict."
        ) from error
    loading.finish(model, info)
    return (model, info) if wants_info else model


def _checked(record: Any, folder: Any) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"{folder} records no rewiring. Load a plain model or an adapter with its own library.")
    if isinstance(record.get("format"), int) and record["format"] > weights.FORMAT:
        raise ValueError(f"{folder} has format {record['format']}, from a newer addnorm. Upgrade to load it.")
    return record


def _for_transformers(model_class: Any, folder: Any, where: Any, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The concrete class, the record, and options that hold the family's own config."""
    import transformers
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    stored = transformers.PreTrainedConfig.get_config_dict(folder, **where)[0]
    given, trusts = options.pop("config", None), bool(options.get("trust_remote_code"))
    if given is not None:  # An Auto class has read the config, and has applied its caller's changes to it.
        if given.model_type != saving.MODEL_TYPE:
            raise TypeError("The folder's own config records the wiring. Pass changes as keywords, not as config=.")
        unchanged = vars(type(given).from_dict(copy.deepcopy(stored)))
        changes = {key: value for key, value in vars(given).items() if value != unchanged.get(key, ...)}
        options = {key.removeprefix("_").removesuffix("_internal"): value for key, value in changes.items()} | options
        options = {key: value for key, value in options.items() if key not in ("name_or_path", "commit_hash")}
    record = _checked(stored.pop(RECORD, None), folder)
    for section in saving.sections(stored):
        section.pop(saving.GUARD, None)
    if "replaced" in record:
        stored = {key: value for key, value in stored.items() if key not in saving.REPLACED} | dict(record["replaced"])
    if trusts and "AutoConfig" in stored.get("auto_map", {}):
        kind = get_class_from_dynamic_module(stored["auto_map"]["AutoConfig"], folder, **where)
    elif stored.get("model_type") in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[stored["model_type"]]
    elif (kind := getattr(model_class, "config_class", None)) is None:
        raise ValueError(f"transformers has no family {stored.get('model_type')}. Pass its class, or trust its code.")

    # As transformers does, the keys that the config has are taken out of the options.
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype", "quantization_config", *where) if key in options}
    config, options = kind.from_dict(stored, return_unused_kwargs=True, name_or_path=str(folder), **options)
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            model_class = type(model_class.from_config(copy.deepcopy(config), trust_remote_code=trusts))
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    config = next((part for part in parts if type(part) is model_class.config_class), config)
    return model_class, record, options | own | {"config": config}


class Loading:
    """One load of a folder."""

    def __init__(
        self, record: dict[str, Any], ordering: OrderingLike | None, norm: NormLike | None, folder: Any
    ) -> None:
        self.folder, self.given, self.record = folder, ordering, record
        try:
            self.stacks = format1.stacks_in(record) if record["format"] == 1 else stacks_in(record)
            orderings = {origin: origin.ordering for origin, _ in self.stacks}
            norms = {origin: origin.norm for origin, _ in self.stacks if origin.norm is not None}
            stored = {description: ordering_from(description) for description in (*orderings.values(), *norms.values())}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{RECORD} in the config.json of {folder} is damaged: {error!r}.") from None
        if norm is not None and not norms:
            raise ValueError(f"{folder} has the model's own norms, so leave out norm=.")
        self.orderings = self._chosen("ordering", ordering, orderings, stored)
        self.norms = self._chosen("norm", norm, norms, stored)

    def _chosen(
        self, keyword: str, given: Any, described: dict[Origin, str], stored: dict[str, Any]
    ) -> dict[Origin, Any]:
        """Beside a stack that has one of ours, what the user has given is meant for the others."""
        own = [json.loads(text)["own"] for text in described.values() if stored[text] is None]
        if own and given is None:
            raise ValueError(f"{self.folder} was rewired to your own {keyword}, {own[0]}. Pass it again as {keyword}=.")
        ours = {origin: stored[text] for origin, text in described.items()}
        return ours if given is None else {origin: (own and value) or given for origin, value in ours.items()}

    def rewiring_class(self, model_class: Any) -> Any:
        """The library then loads the weights of the new modules with all the others."""

        @functools.wraps(model_class.__init__)
        def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
            model.__class__ = model_class
            model_class.__init__(model, *args, **kwargs)
            self._rewire(model)

        def extract_init_dict(config: dict[str, Any], **options: Any) -> Any:
            return model_class.extract_init_dict({key: config[key] for key in config if key != RECORD}, **options)

        members: dict[str, Any] = {"__init__": __init__}
        if hasattr(model_class, "load_config"):  # diffusers would round the designs, and keep the record as a setting.
            members["_keep_in_fp32_modules"] = [*(model_class._keep_in_fp32_modules or []), "design"]
            members["extract_init_dict"] = staticmethod(extract_init_dict)
        return namesake(model_class, (model_class,), members, type(model_class))

    def _rewire(self, model: nn.Module) -> None:
        self.installation, modules = Installation(model, will_be_loaded=True), dict(model.named_modules())
        keys = dict(model.named_parameters())

        def live(name: str) -> str:
            names = [base_prefix(model) + name.removeprefix(BASE) if name.startswith(BASE) else name]
            names += [name.removeprefix(BASE)]
            return next((own for own in names if own in modules or own in keys), names[0])

        for path, length in self.record.get("lengths", {}).items():  # The config may still count removed blocks.
            if live(path) in modules:
                del modules[live(path)][length:]
        stacks = [(origin, [replace(own, name=live(own.name)) for own in blocks]) for origin, blocks in self.stacks]
        if self.record["format"] > 1:  # A part of the model has only some. The locks catch any that it has elsewhere.
            stacks = [stack for stack in stacks if stack[1][0].name in modules] or stacks
        try:
            self._install(stacks, live)
        except AttributeError as error:
            raise ValueError(
                f"{self.folder} records a wiring that {type(model).__name__} does not have: {error}. Load it with the "
                "class that saved it, and take any part from that. The config must count every block."
            ) from None
        self.locked = saving.locked_keys(model) if self.record.get("is_locked", self.record["format"] > 1) else []
        for key in self.locked:
            _reshape(model, key, lambda weight: weight[None])

    def _install(self, stacks: list[Stack], live: Any) -> None:
        installation, modules = self.installation, dict(self.installation.model.named_modules())
        installation.prepare([[block.name for block in blocks] for _, blocks in stacks])
        ends_in_a_norm = [
            installation.install(origin, blocks, self.orderings[origin], self.norms.get(origin))
            for origin, blocks in stacks
        ]
        is_old = self.record["format"] == 1
        bypassed = format1.bypassed(self.record, ends_in_a_norm) if is_old else self.record["bypassed"]
        for name in map(live, bypassed):
            if name in modules:
                installation.bypass(name)
        for end in self.record.get("ends", []):
            name, origin = live(end["at"]), self.stacks[end["stack"]][0]
            if name in modules and end["function"] is None:
                installation.replace(name, origin)
            elif name in modules:
                function = renamed(norm_from_json(end["function"]), live)
                installation.take_over_call(function, name, origin, end["is_replaced"])

    def finish(self, model: nn.Module, info: dict[str, Any]) -> None:
        rewirings = [block.rewiring for block in model.modules() if isinstance(block, Rewired)]
        keys = [*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])]
        keys = [key for key in keys if not (".modules_to_save." in key and key.endswith(weights.KEY))]  # An adapter's.
        if self.record["format"] == 1:
            keys = [key for key in [*keys, *info["unexpected_keys"]] if not key.endswith(f".{weights.KEY}")]
            info["missing_keys"] = type(info["missing_keys"])(key for key in info["missing_keys"] if key in keys)
        if wrong := sorted(key for key in keys if "rewiring." in key or key in self.locked):
            raise ValueError(
                f"The weights in {self.folder} do not fit this ordering. The first that differs is {wrong[0]}."
            )
        differences = [weights.difference(own, weights.decoded(own.wiring)) for own in rewirings]
        if self.record["format"] == 1:
            differences = [format1.difference(self.record, rewirings, self.given)]
        if found := next(filter(None, differences), None):
            raise ValueError(f"ordering= or norm= is not the one that {self.folder} was rewired to: {found}.")
        for key in self.locked:
            _reshape(model, key, lambda weight: weight[0])
        for owner, name in self.installation.unused:  # Loading has replaced the parameters.
            owner.get_parameter(name).requires_grad_(False)


def _reshape(model: nn.Module, key: str, change: Any) -> None:
    path, _, name = key.rpartition(".")
    module, parameter = model.get_submodule(path), model.get_parameter(key)
    hook: Any = getattr(module, "_hf_hook", None)
    if (offloaded := getattr(hook, "weights_map", None)) is not None:  # accelerate keeps the weight on disk.
        hook.weights_map = {own: offloaded[own] for own, _ in module.named_parameters(recurse=False)}
        hook.weights_map[name] = change(offloaded[name])
    setattr(module, name, nn.Parameter(change(parameter.detach()), parameter.requires_grad))

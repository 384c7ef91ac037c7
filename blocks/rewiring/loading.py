"""Builds a model, rewires it by a folder's record, and has its library load the weights."""

import functools
import json
from dataclasses import replace
from typing import Any

from torch import nn

from ..design import NormLike, OrderingLike
from ..subclasses import namesake
from . import configs, saving, wiring
from .hooks import Rewired
from .installing import Installation
from .norm_functions import norm_from_json, renamed
from .plan import Origin
from .record import BASE, RECORD, Stack, base_prefix, ordering_from, stacks_in


class Loading:
    """One load of a folder."""

    def __init__(
        self, record: dict[str, Any], ordering: OrderingLike | None, norm: NormLike | None, folder: Any
    ) -> None:
        self.folder, self.record = folder, record
        try:
            self.stacks = self._stacks()
            orderings = {origin: origin.ordering for origin, _ in self.stacks}
            norms = {origin: origin.norm for origin, _ in self.stacks if origin.norm is not None}
            stored = {description: ordering_from(description) for description in (*orderings.values(), *norms.values())}
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{RECORD} in the config.json of {folder} is damaged: {error!r}.") from None
        if norm is not None and not norms:
            raise ValueError(f"{folder} has the model's own norms, so leave out norm=.")
        self.orderings = self._chosen("ordering", ordering, orderings, stored)
        self.norms = self._chosen("norm", norm, norms, stored)

    def _stacks(self) -> list[Stack]:
        return stacks_in(self.record)

    def _chosen(
        self, keyword: str, given: Any, described: dict[Origin, str], stored: dict[str, Any]
    ) -> dict[Origin, Any]:
        """Beside a stack that has one of ours, what the user has given is meant for the others."""
        own = [json.loads(text)["own"] for text in described.values() if stored[text] is None]
        if own and given is None:
            raise ValueError(f"{self.folder} was rewired to your own {keyword}, {own[0]}. Pass it again as {keyword}=.")
        ours = {origin: stored[text] for origin, text in described.items()}
        return ours if given is None else {origin: (own and value) or given for origin, value in ours.items()}

    def load(self, model_class: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        kind = self._rewiring_class(model_class)
        try:
            model, info = kind.from_pretrained(self.folder, output_loading_info=True, **options)
            self._check(model, info)
        except wiring.OtherWiring as error:
            raise ValueError(f"ordering= or norm= is not the one that {self.folder} was rewired to: {error}") from None
        for owner, name in self.installation.unused:  # Loading has replaced the parameters.
            owner.get_parameter(name).requires_grad_(False)
        saving.remember_all(model)
        return model, info

    def _rewiring_class(self, model_class: Any) -> Any:
        """The library then loads the weights of the new modules with all the others."""

        @functools.wraps(model_class.__init__)
        def __init__(model: Any, *args: Any, **kwargs: Any) -> None:
            model.__class__ = model_class
            model_class.__init__(model, *args, **kwargs)
            self._rewire(model)

        def load_config(*args: Any, **options: Any) -> Any:
            stored, *others = model_class.load_config(*args, **options)
            return configs.without_record(stored), *others

        members: dict[str, Any] = {"__init__": __init__}
        if hasattr(model_class, "load_config"):  # diffusers would round the designs, and stop at our guard.
            members["_keep_in_fp32_modules"] = [*(model_class._keep_in_fp32_modules or []), "design"]
            members["load_config"] = staticmethod(load_config)
        return namesake(model_class, (model_class,), members, type(model_class))

    def _rewire(self, model: nn.Module) -> None:
        self.installation = Installation(model, will_be_loaded=True)
        self.modules, self.names = dict(model.named_modules()), dict(model.named_parameters()).keys()
        for path, length in self.record["lengths"].items():  # The config may still count removed blocks.
            if self._live(path) in self.modules:
                del self.modules[self._live(path)][length:]
        stacks = [(origin, [replace(own, name=self._live(own.name)) for own in held]) for origin, held in self.stacks]
        try:  # A part of the saved model has only some of the stacks.
            self._install([stack for stack in stacks if stack[1][0].name in self.modules] or stacks)
        except AttributeError as error:
            raise self._other_class(str(error)) from None

    def _live(self, name: str) -> str:
        """The name that a recorded module or parameter has in this model."""
        short, prefix = name.removeprefix(BASE), base_prefix(self.installation.model)
        names = [prefix + short if name.startswith(BASE) else name, short]
        return next((own for own in names if own in self.modules or own in self.names), names[0])

    def _install(self, stacks: list[Stack]) -> None:
        self.installation.prepare([[block.name for block in blocks] for _, blocks in stacks])
        installed = [
            self.installation.install(origin, blocks, self.orderings[origin], self.norms.get(origin))
            for origin, blocks in stacks
        ]
        for end in self._ends(installed):
            if (name := self._live(end["at"])) in self.modules:
                function = end["function"] and renamed(norm_from_json(end["function"]), self._live)
                self.installation.end(name, function, self.stacks[end["stack"]][0] if end["is_replaced"] else None)

    def _ends(self, end_in_a_norm: list[bool]) -> list[dict[str, Any]]:
        return self.record["ends"]

    def _check(self, model: Any, info: dict[str, Any]) -> None:
        for name, block in model.named_modules():
            if isinstance(block, Rewired) and f"{name}.rewiring.{wiring.KEY}" not in info["missing_keys"]:
                block.rewiring.check(block.rewiring.wiring)
        keys = [*info["missing_keys"], *(entry[0] for entry in info["mismatched_keys"])]
        if wrong := sorted(key for key in keys if "rewiring." in key):
            raise ValueError(
                f"The weights in {self.folder} do not fit this ordering. The first that differs is {wrong[0]}."
            )
        for key in [key for key in info["unexpected_keys"] if key.endswith(f".rewiring.{wiring.KEY}")]:
            block = key.rpartition(".rewiring.")[0].removeprefix(f"{getattr(model, 'base_model_prefix', '')}.")
            if (name := self._live(BASE + block)) in self.modules:
                raise self._other_class(f"it would leave {name} plain")

    def _other_class(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.folder} records a wiring that {type(self.installation.model).__name__} does not have: {reason}. "
            "Load it with the class that saved it, and take any part from that. The config must count every block."
        )

"""Stand-ins for the Auto classes of transformers. The file in each saved folder imports this one, so it cannot move."""

from typing import Any

import transformers

from . import configs
from .pretrained import FILE_OPTIONS, checked_record, family_of, from_pretrained
from .record import RECORD


class _StandIn:
    @classmethod
    def register_for_auto_class(cls, *args: Any, **options: Any) -> None:
        """What is loaded is of its family's class, so there is nothing to register."""


class _Config(_StandIn):
    @classmethod
    def from_pretrained(cls, folder: Any, **options: Any) -> Any:
        """A config of the family, with its aliases and parts, that still says that it is rewired."""
        where = {name: options[name] for name in FILE_OPTIONS if name in options}
        stored, options = transformers.PreTrainedConfig.get_config_dict(folder, **options)
        ours = {key: stored[key] for key in configs.REPLACED} | {RECORD: checked_record(stored, folder)}
        stored = configs.without_record(stored)
        family = family_of(stored, folder, where, trusts=True) or transformers.PreTrainedConfig
        result = family.from_dict(stored, **options)
        config: Any = result[0] if isinstance(result, tuple) else result
        configs.set_class(config, configs.config_class(family, None))
        config.__dict__.update(ours)
        for name in family.sub_configs:
            if (part := getattr(config, name, None)) is not None:
                setattr(part, configs.GUARD, configs.TRUSTING)
        return result


class _Model(_StandIn):
    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, **options: Any) -> Any:
        return from_pretrained(getattr(transformers, cls.__name__), folder, *args, **options)

    @classmethod
    def _from_config(cls, *args: Any, **options: Any) -> Any:
        raise ValueError("A rewired model cannot be built from its config alone. Load it with from_pretrained.")


def __getattr__(name: str) -> type:
    if not name.startswith("Auto"):
        raise AttributeError(name)
    return _Config if name == "AutoConfig" else type(name, (_Model,), {})

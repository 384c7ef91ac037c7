"""Writes a saved model's record into its config.json, so that only our loader takes the folder, and reads it back."""

import functools
import json
import shutil
from pathlib import Path
from typing import Any

from ..subclasses import namesake
from .record import RECORD

MODEL_TYPE, FOLDER_CODE = "addnorm_rewired", "addnorm_rewired"
REPLACED = "model_type", "architectures", "auto_map"
"""The keys that tell loaders what to build. The record keeps their own values."""
GUARD, DIFFUSERS_GUARD = "transformers_weights", "quantization_config"
"""A library's own classes refuse to load a config that has our advice under its key."""
ADVICE = "this model is rewired, so load it with blocks.from_pretrained(ModelClass, folder)"
TRUSTING = f"{ADVICE}, or with trust_remote_code=True"


@functools.cache
def config_class(family: Any, record: str | None) -> Any:
    """The class of a rewired model's config, which remembers the record. Without one, that of a folder's config.

    The record is no attribute of the instance, because those are copied into the configs of plain models.
    """

    def to_json_file(config: Any, json_file_path: Any, use_diff: bool = True) -> None:
        values = json.loads(config.to_json_string(use_diff=use_diff))
        _write(Path(json_file_path), values if record is None else _rewired(values, family, json.loads(record)))

    def __reduce_ex__(config: Any, protocol: int) -> Any:
        return new_config, (family, record), vars(config)

    def __eq__(config: Any, other: Any) -> bool:
        return isinstance(other, family) and vars(config) == vars(other)

    members = {function.__name__: function for function in (to_json_file, __reduce_ex__, __eq__)}
    kind = namesake(family, (family,), members | {"__init__": family.__init__}, type(family))
    kind.plain_class = family
    setattr(kind, GUARD, TRUSTING)  # On the class, since saving deletes an instance's own.
    if record is None:  # Under the family's name, the Auto classes would build the family's model.
        kind.__name__, kind.model_type = f"Rewired{family.__name__}", MODEL_TYPE
    else:  # They find their own families by name, but a user's by its class.
        for mapping in [own for own in _auto_mappings(family).values() if kind not in own]:
            mapping.register(kind, mapping[family], exist_ok=True)
    return kind


def new_config(family: type, record: str | None) -> Any:  # Pickles call it by this name.
    return object.__new__(config_class(family, record))


def plain_class(config: Any) -> Any:
    return vars(type(config)).get("plain_class", type(config))


def set_class(config: Any, kind: type) -> None:
    """In place, since the parts of a model share its config."""
    object.__setattr__(config, "__class__", kind)


def _auto_mappings(family: type) -> dict[str, Any]:
    """For each Auto class that has a model of this family, its table of models."""
    from transformers.models.auto import modeling_auto

    mappings = {name: getattr(kind, "_model_mapping", None) for name, kind in vars(modeling_auto).items()}
    return {name: mapping for name, mapping in mappings.items() if mapping is not None and family in mapping}


def _rewired(values: dict[str, Any], family: type, record: dict[str, Any]) -> dict[str, Any]:
    names = *_auto_mappings(family), *values.get("auto_map", {})
    autos = [name for name in names if name.startswith(("AutoM", "AutoB"))]
    return values | {
        RECORD: record | {"replaced": [[key, values[key]] for key in REPLACED if key in values]},
        "auto_map": {name: f"{FOLDER_CODE}.{name}" for name in (*autos, "AutoConfig")},
        "architectures": [f"Rewired{name}" for name in values.get("architectures") or []],
        "model_type": MODEL_TYPE,
    }


def _write(path: Path, values: dict[str, Any]) -> None:
    for section in _sections(values):
        section[GUARD] = TRUSTING
    shutil.copyfile(Path(__file__).with_name("folder_code.py"), path.with_name(f"{FOLDER_CODE}.py"))
    path.write_text(as_text(values), encoding="utf-8")


def as_text(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


def _sections(values: dict[str, Any]) -> list[dict[str, Any]]:
    """A config of transformers, and those of its parts."""
    inner = [own for value in values.values() if isinstance(value, dict) for own in _sections(value)]
    return [values, *inner] if "model_type" in values else []


def for_diffusers(values: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    replaced = [[key, values[key]] for key in values if key == DIFFUSERS_GUARD]
    return values | {RECORD: record | {"replaced": replaced}, DIFFUSERS_GUARD: {"quant_method": ADVICE}}


def without_record(values: dict[str, Any]) -> dict[str, Any]:
    """The values of a folder's config, as they are for the plain model."""
    for section in _sections(values):
        section.pop(GUARD, None)
    if (replaced := values.pop(RECORD, {}).get("replaced")) is None:
        return values
    ours = REPLACED if "model_type" in values else [DIFFUSERS_GUARD]
    return {key: value for key, value in values.items() if key not in ours} | dict(replaced)

"""What makes two runs the same run: every setting that can change the numbers, the data, and the user's code.

Settings are nested dictionaries here, as they are stored, and a key is written with dots.
"""

import hashlib
import json
import re
from typing import Any

from .migrations import added_keys

# These cannot change a run's numbers. The data counts by its content.
UNNAMED = [
    "out",
    "report",
    "compare",
    "logger",
    "data.path",
    "data.val_path",
    "trainer.checkpoint_seconds",
    "trainer.keep_checkpoints",
]
DERIVED = ("model.derived_dim", "model.derived_ff_dim", "trainer.timed_steps")
"""These follow from `model.parameters` and from `compare.equal=time`."""
VARIANT = ("ordering.", "norm.")
"""How the keys of a run's variant start. All others belong to its setting."""
NAME = re.compile(r"[\w-]*-[0-9a-f]{16}")


def run_name(settings: dict[str, Any]) -> str:
    named = relevant(settings)
    for key, as_before in added_keys(named).items():
        section, name = _locate(named, key)
        if name in section and section[name] == as_before:
            del section[name]
    digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:16]
    return re.sub(r"[^\w-]", "_", f"{named['ordering']['name'][:40]}-{named['norm']['name'][:40]}-{digest}")


def tuning_name(settings: dict[str, Any]) -> str:
    """Shared by the runs that differ in nothing but seed and rate."""
    return run_name(settings | {"seed": None, "optim": settings["optim"] | {"lr": None}})


def place_of(settings: dict[str, Any]) -> dict[str, Any]:
    """What a run records of its place in a sweep, beside its stage."""
    flat = flattened(settings)
    variant = {key: flat.pop(key) for key in list(flat) if key.startswith(VARIANT)}
    return {"variant": variant, "setting": flat, "tuning": tuning_name(settings)}


def filled(settings: dict[str, Any]) -> dict[str, Any]:
    settings = _copy(settings)
    for key, as_before in added_keys(settings).items():
        section, name = _locate(settings, key)
        section.setdefault(name, as_before)
    return settings


def relevant(settings: dict[str, Any]) -> dict[str, Any]:
    settings = _copy(settings)
    for key in UNNAMED:
        section, name = _locate(settings, key)
        section.pop(name, None)
    return settings


def flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Values by dotted key. A list or a deeper dictionary becomes its JSON, so that every value can be hashed."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        elif value is not None:
            flat[key] = value
    return {key: json.dumps(value) if isinstance(value, (list, dict)) else value for key, value in flat.items()}


def _copy(settings: dict[str, Any]) -> dict[str, Any]:
    """Deep enough to add and remove keys. `deepcopy` would cost a large report seconds."""
    return {key: dict(value) if isinstance(value, dict) else value for key, value in settings.items()}


def _locate(settings: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The section that holds a key, and its name there. A section that this task lacks is an empty stand-in."""
    section, _, name = key.rpartition(".")
    if not section:
        return settings, name
    return (settings[section] if isinstance(settings.get(section), dict) else {}), name

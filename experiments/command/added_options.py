"""Offers Hydra the options in `configs/added.yaml`, except those for which the user has a file of that name."""

from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore


def read() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(resources.files("blocks.configs").joinpath("added.yaml").read_bytes())


def offer(search_path: list[str]) -> None:
    store = ConfigStore.instance()
    for group, options in read().items():
        for name, node in options.items():
            if any(_has(place, f"{group}/{name}.yaml") for place in search_path):
                # Hydra would take a stored option for the schema of the user's file.
                store.repo.get(group, {}).pop(f"{name}.yaml", None)
            else:
                store.store(name, node, group, package="_global_" if group == "experiment" else None)


def _has(place: str, file: str) -> bool:
    if not place.startswith("pkg://"):
        return Path(place.removeprefix("file://"), file).is_file()
    try:
        return resources.files(place.removeprefix("pkg://").replace("/", ".")).joinpath(file).is_file()
    except ImportError:
        return False  # Hydra warns of it.

"""Offers Hydra the options and groups in `configs/added.yaml`, except where the user has their own of that name."""

from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

ADDED_GROUPS = ("architecture", "logger")


def read() -> dict[str, dict[str, Any]]:
    return yaml.safe_load(resources.files("blocks.configs").joinpath("added.yaml").read_bytes())


def offer(search_path: list[str]) -> None:
    store = ConfigStore.instance()
    for group, options in read().items():
        theirs = {file.name for file in _users_files(search_path, group)}
        for name, node in options.items():
            if f"{name}.yaml" in theirs:  # Hydra would take a stored option for the schema of the user's file.
                store.repo.get(group, {}).pop(f"{name}.yaml", None)
            else:
                store.store(name, node, group, package="_global_" if group == "experiment" else None)

    # Before we had such a group, a user's could only set other keys, through a package header. It stays theirs.
    free = [
        group
        for group in ADDED_GROUPS
        if not any(b"@package" in file.read_bytes() for file in _users_files(search_path, group))
    ]
    store.store("groups", {"defaults": [{f"/{group}": None} for group in free]}, "hydra/added")


def _users_files(search_path: list[str], group: str) -> Iterator[Traversable]:
    for place in search_path:
        folder: Traversable = Path(place.removeprefix("file://"), group)
        if place.startswith("pkg://"):
            try:
                folder = resources.files(place.removeprefix("pkg://").replace("/", ".")).joinpath(group)
            except ImportError:
                continue  # Hydra warns of it.
        if folder.is_dir():
            yield from (file for file in folder.iterdir() if file.name.endswith(".yaml"))

"""Puts `added_configs/` last on Hydra's search path, whatever config and search path the user brings."""

import os
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf

from .arguments import Arguments, as_string

PLACE = "pkg://blocks.added_configs"
ADDED_GROUPS = ("architecture", "logger")


def offer(arguments: Arguments) -> list[str]:
    """Return the arguments for Hydra, with the search path among them."""
    if {"-sc", "--shell-completion"} & set(arguments.words):  # Completion takes no overrides, and composes by itself.
        return arguments.words
    os.environ.update(ADDNORM_SEARCHPATH="null", ADDNORM_GROUPS="groups")  # configs/config.yaml reads these.
    folders = [arguments.config_path or "pkg://blocks.configs", *filter(None, [arguments.config_dir])]
    search_path = arguments.search_path
    if search_path is None:
        search_path = _search_path_of(arguments.config_name or "config", folders)
    search_path = [place for place in search_path if place != PLACE]  # A further rank of DDP is given ours too.

    # Before we had such a group, a user's could only set other keys, through a package header. It stays theirs.
    free = [
        group
        for group in ADDED_GROUPS
        if not any(b"@package" in file.read_bytes() for file in _files([*folders, *search_path], group))
    ]
    ConfigStore.instance().store("groups", {"defaults": [{f"/{group}": None} for group in free]}, "hydra/added")
    if {"-h", "--help"} & set(arguments.words):  # Hydra's own list leaves out what is on the search path.
        os.environ["ADDNORM_CHOICES"] = _choices([*folders, *search_path, PLACE])
    places = ",".join(map(as_string, [*search_path, PLACE]))
    return arguments.for_hydra(f"hydra.searchpath=[{places}]")


def _choices(places: list[str]) -> str:
    """A line for each config group, with its options in all those places."""
    groups = {entry.name for entry in _entries(places, "") if entry.is_dir()}
    lines = []
    for group in sorted(groups):
        if options := sorted({file.name.removesuffix(".yaml") for file in _files(places, group)}):
            lines.append(f"{group}: {', '.join(options)}")
    return "\n".join(lines).replace("$", "$$")  # The help is a `string.Template`.


def _search_path_of(config_name: str, folders: list[str]) -> list[str]:
    """The search path that the primary config names. Ours, on the command line, would replace it."""
    setup_globals()  # Hydra's resolvers, which the path may use.
    group, _, name = config_name.removesuffix(".yaml").rpartition("/")
    for file in _files(folders, group):
        if file.name == f"{name}.yaml":
            with file.open(encoding="utf-8") as text:
                return list(OmegaConf.select(OmegaConf.load(text), "hydra.searchpath") or [])
    return []  # Hydra says that it is missing.


def _files(places: list[str], group: str) -> Iterator[Traversable]:
    return (file for file in _entries(places, group) if file.name.endswith(".yaml"))


def _entries(places: list[str], group: str) -> Iterator[Traversable]:
    for place in places:
        folder: Traversable = Path(place.removeprefix("file://"), group)
        if place.startswith("pkg://"):
            try:
                folder = resources.files(place.removeprefix("pkg://").replace("/", ".")).joinpath(group)
            except ImportError:
                continue  # Hydra warns of it.
        if folder.is_dir():
            yield from folder.iterdir()

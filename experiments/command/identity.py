"""A run's settings as they are stored and named: with the hashes of its data and of the user's code."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from ..settings import USER_GROUPS, BenchmarkSettings, Settings, TrainSettings
from ..store import names, ownership
from ..store.migrations import AS_BEFORE, LATER_TABLES, MUON_RULE
from .assembly import corpus_for, sized
from .reading import read_settings
from .user_code import fingerprint


def identity(settings: Settings) -> dict[str, Any]:
    values = names.relevant(settings.model_dump(mode="json"))
    for group in USER_GROUPS:
        if (choice := getattr(settings, group)) and (code := fingerprint(choice)):
            values[group]["code"] = code
    if isinstance(settings, BenchmarkSettings) and "norms" in settings.benchmark.tables:
        values["benchmark"]["tables"] = [name for name in settings.benchmark.tables if name not in LATER_TABLES]
    if isinstance(settings, TrainSettings):
        corpus = corpus_for(settings)
        values["data"]["sha256"] = corpus.sha256
        values["data"]["dtype"] = settings.data.dtype or AS_BEFORE["data.dtype"]  # A file that needs one has one.
        if settings.architecture and settings.optim.name == "muon":
            values["optim"][MUON_RULE] = 2
        if corpus.val_sha256:
            values["data"]["val_sha256"] = corpus.val_sha256
        if settings.model.parameters:
            model = sized(settings, corpus.vocabulary_size).model
            values["model"] |= zip(names.DERIVED, (model.dim, model.ff_dim), strict=True)
    return values


def run_id(settings: Settings) -> str:
    return names.run_name(identity(settings))


def claim(folder: Path, settings: Settings) -> None:
    ownership.claim_run_folder(folder, run_id(settings), settings.model_dump(mode="json"))


def resolve_run_name(*, _root_: DictConfig) -> str:
    """The `${run_name:}` resolver: a run's folder keeps its name when the grid around it changes."""
    return run_id(read_settings(_root_))

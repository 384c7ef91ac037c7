"""A run's settings as they are stored and named: with the hashes of its data and of the user's code."""

from pathlib import Path
from typing import Any

from ..settings import USER_GROUPS, BenchmarkSettings, Settings, TrainSettings
from ..store import names, ownership
from ..store.migrations import AS_BEFORE, LATER_TABLES, MUON_RULE
from .assembly import corpus_for, sized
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
            values["model"] |= {"derived_dim": model.dim, "derived_ff_dim": model.ff_dim}
    return values


def run_id(settings: Settings) -> str:
    return names.run_name(identity(settings))


def claim(folder: Path, settings: Settings) -> None:
    name, config = run_id(settings), settings.model_dump(mode="json")
    ownership.check_run_folder(folder, name, config)
    ownership.claim_run_folder(folder, name, config)

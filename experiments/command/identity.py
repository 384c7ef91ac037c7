"""What makes two runs the same run: every setting that can change the numbers, the text, and the user's code."""

import hashlib
import json
import re
from typing import Any

from omegaconf import DictConfig

from ..training.text import load_corpus
from .settings import Settings, TrainSettings, read_settings
from .user_code import fingerprint

IRRELEVANT: Any = {"out": True, "report": True, "data": {"path"}, "trainer": {"checkpoint_seconds"}}


def identity(settings: Settings) -> dict[str, Any]:
    values = settings.model_dump(mode="json", exclude=IRRELEVANT)
    for group in "ordering", "norm":
        if code := fingerprint(getattr(settings, group)):
            values[group]["code"] = code
    if isinstance(settings, TrainSettings):
        values["data"]["sha256"] = load_corpus(settings.data).sha256
    return values


def run_id(settings: Settings) -> str:
    digest = hashlib.sha256(json.dumps(identity(settings), sort_keys=True).encode()).hexdigest()[:16]
    return re.sub(r"[^\w-]", "_", f"{settings.ordering.name[:40]}-{settings.norm.name[:40]}-{digest}")


def run_name(*, _root_: DictConfig) -> str:
    """The `${run_name:}` resolver: a run's folder keeps its name when the grid around it changes."""
    return run_id(read_settings(_root_))

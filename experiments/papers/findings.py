"""A claim with its verdict, and the seeded runs that measure one."""

from dataclasses import dataclass
from typing import Any

from ..command import assembly
from ..settings import Choice, PapersSettings
from ..training.learner import Learner
from ..training.loop import fit


@dataclass
class Finding:
    source: str
    statement: str
    measured: str
    rule: str
    holds: bool


def trained(settings: PapersSettings) -> Learner:
    learner = assembly.build_learner(settings)
    fit(learner)
    return learner


def seeded(settings: PapersSettings, ordering: str | Choice, depth: int, **optim: Any) -> list[PapersSettings]:
    changes = {
        "ordering": Choice(name=ordering) if isinstance(ordering, str) else ordering,
        "model": settings.model.model_copy(update={"depth": depth}),
        "optim": settings.optim.model_copy(update=optim),
        "trainer": settings.trainer.model_copy(update={"diagnostics": True, "devices": 1}),
    }
    seeds = range(settings.seed, settings.seed + settings.papers.seeds)
    return [settings.model_copy(update=changes | {"seed": seed}) for seed in seeds]

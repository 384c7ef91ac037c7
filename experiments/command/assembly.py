"""Builds from a run's settings what training is handed: its corpus, its model, its learner and its logger."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import torch
from hydra.utils import to_absolute_path
from torch import nn

from ..data.batches import Batches
from ..data.corpus import Corpus, load_corpus
from ..settings import TrainSettings
from ..training.model import LanguageModel
from . import user_code

if TYPE_CHECKING:
    from ..training.learner import Learner


def corpus_for(settings: TrainSettings) -> Corpus:
    """Paths start where the command was typed, also under hydra.job.chdir."""
    return load_corpus(settings.data, Path(to_absolute_path(".")))


def build_model(settings: TrainSettings, vocabulary_size: int) -> nn.Module:
    ordering, norm = user_code.build(settings.ordering), user_code.build(settings.norm)
    if settings.architecture is None:
        return LanguageModel(settings.model, vocabulary_size, settings.data.context, ordering, norm, settings.seed)
    torch.manual_seed(settings.seed)
    model = user_code.build(settings.architecture, _partial_=True)(
        vocabulary_size=vocabulary_size,
        context=settings.data.context,
        dim=settings.model.dim,
        depth=settings.model.depth,
        ordering=ordering,
        norm=norm,
    )
    if not isinstance(model, nn.Module):
        raise TypeError(f"its _target_ must return a torch.nn.Module, got {type(model).__name__}.")
    return model


def build_learner(settings: TrainSettings) -> "Learner":
    from ..training.learner import Learner  # Lightning takes seconds to import.

    batches = Batches(corpus_for(settings), settings.data, settings.seed)
    model = build_model(settings, batches.corpus.vocabulary_size)
    return Learner(model, batches, settings.optim, settings.trainer, settings.seed)


def build_logger(settings: TrainSettings, folder: Path) -> Any:
    """A logger that writes files does so in the run's folder, unless it is told otherwise."""
    if settings.logger is None:
        return None
    arguments = dict(settings.logger)
    if "save_dir" in inspect.signature(user_code.load(arguments["_target_"])).parameters:
        arguments.setdefault("save_dir", str(folder))
    return hydra.utils.instantiate(arguments, _convert_="all")

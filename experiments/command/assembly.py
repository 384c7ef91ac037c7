"""Builds from a run's settings what training is handed: its corpus, its model and its learner."""

from typing import TYPE_CHECKING

from ..training.batches import Batches
from ..training.model import LanguageModel
from ..training.text import load_corpus
from . import user_code
from .settings import TrainSettings

if TYPE_CHECKING:
    from ..training.learner import Learner


def build_model(settings: TrainSettings, vocabulary_size: int) -> LanguageModel:
    ordering, norm = user_code.build(settings.ordering), user_code.build(settings.norm)
    return LanguageModel(settings.model, vocabulary_size, settings.data.context, ordering, norm, settings.seed)


def build_learner(settings: TrainSettings) -> "Learner":
    from ..training.learner import Learner  # Lightning takes seconds to import.

    batches = Batches(load_corpus(settings.data), settings.data, settings.seed)
    model = build_model(settings, len(batches.corpus.alphabet))
    return Learner(model, batches, settings.optim, settings.trainer, settings.seed)

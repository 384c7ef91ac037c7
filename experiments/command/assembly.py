"""Builds from a run's settings what training is handed: its corpus, its model and its learner."""

from pathlib import Path
from typing import TYPE_CHECKING

from hydra.utils import to_absolute_path

from ..errors import UserError
from ..training import hardware
from ..training.batches import Batches
from ..training.model import LanguageModel, least_training_bytes
from ..training.text import Corpus, load_corpus
from . import user_code
from .settings import TrainSettings

if TYPE_CHECKING:
    from ..training.learner import Learner


def corpus_for(settings: TrainSettings) -> Corpus:
    """Paths start where the command was typed, also under hydra.job.chdir."""
    return load_corpus(settings.data, Path(to_absolute_path(".")))


def check_machine(settings: TrainSettings, card: int = 0) -> None:
    hardware.check_accelerator(settings.trainer)
    model, vocabulary_size = settings.model, len(corpus_for(settings).alphabet)
    needed = least_training_bytes(model, settings.data, settings.trainer, vocabulary_size)
    if needed > (available := hardware.memory_bytes(settings.trainer, card)):
        raise UserError(
            f"model.depth={model.depth} and model.dim={model.dim} with data.batch_size={settings.data.batch_size} "
            f"need at least {needed / 1e9:,.1f} GB of memory to train, and this machine has {available / 1e9:,.1f} GB."
        )


def build_model(settings: TrainSettings, vocabulary_size: int) -> LanguageModel:
    ordering, norm = user_code.build(settings.ordering), user_code.build(settings.norm)
    return LanguageModel(settings.model, vocabulary_size, settings.data.context, ordering, norm, settings.seed)


def build_learner(settings: TrainSettings) -> "Learner":
    from ..training.learner import Learner  # Lightning takes seconds to import.

    batches = Batches(corpus_for(settings), settings.data, settings.seed)
    model = build_model(settings, len(batches.corpus.alphabet))
    return Learner(model, batches, settings.optim, settings.trainer, settings.seed)

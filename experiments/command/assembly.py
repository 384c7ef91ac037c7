"""Builds from a run's settings what training is handed: its corpus, its model, its learner and its logger."""

import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import psutil
import torch
from hydra.utils import to_absolute_path
from torch import nn

from ..data.batches import Batches
from ..data.corpus import Corpus, load_corpus
from ..errors import OutOfReach, UserError
from ..settings import USER_GROUPS, TrainSettings
from ..training.model import LanguageModel
from ..training.sizing import Widths, widths_for
from . import user_code

if TYPE_CHECKING:
    from ..training.learner import Learner

MOST_CURVE_POINTS = 6
_derived: dict[tuple[Any, ...], Widths] = {}


def corpus_for(settings: TrainSettings) -> Corpus:
    """Paths start where the command was typed, also under hydra.job.chdir."""
    return load_corpus(settings.data, Path(to_absolute_path(".")))


def sized(settings: TrainSettings, vocabulary_size: int) -> TrainSettings:
    """The settings with the widths that `model.parameters` leads to, if that is set."""
    if settings.model.parameters is None:
        return settings
    sections = settings.model_dump_json(include={"model", *USER_GROUPS})
    code = [user_code.fingerprint(choice) for group in USER_GROUPS if (choice := getattr(settings, group))]
    key = sections, vocabulary_size, settings.data.context, *code
    if key not in _derived:
        _derived[key] = _derive_widths(settings, settings.model.parameters, vocabulary_size)
    return with_widths(settings, _derived[key])


def with_widths(settings: TrainSettings, widths: Widths) -> TrainSettings:
    changes: dict[str, Any] = {"model": settings.model.model_copy(update={**widths._asdict(), "parameters": None})}
    if settings.architecture and "ff_dim" in settings.architecture.arguments:
        changes["architecture"] = settings.architecture.model_copy(update={"ff_dim": widths.ff_dim})
    return settings.model_copy(update=changes)


def _derive_widths(settings: TrainSettings, target: int, vocabulary_size: int) -> Widths:
    model = settings.model
    step = model.heads * (2 if model.positions == "rotary" or settings.architecture else 1)

    def count(widths: Widths) -> int:
        # Users' code may need real numbers as it is built.
        with torch.random.fork_rng(devices=[]), torch.device("cpu" if settings.has_other_code else "meta"):
            built = build_model(with_widths(settings, widths), vocabulary_size)
        return sum(parameter.numel() for parameter in built.parameters())

    try:
        if model.depth * step**2 > target:  # Building so deep a model could take minutes.
            raise UserError(f"the blocks alone have more, even at the least width, {step}.")
        if settings.has_other_code and 4 * target > psutil.virtual_memory().total:
            raise UserError("it is sized by building it here, and this machine has too little memory for that.")
        return widths_for(target, count, step, (model.ff_dim or 4 * model.dim) / model.dim)
    except Exception as error:  # The user's code may raise anything.
        where = f"ordering={settings.ordering.name} with model.depth={model.depth} and model.heads={model.heads}"
        raise OutOfReach(f"model.parameters={target} cannot be met by {where}: {user_code.describe(error)}") from error


def build_model(settings: TrainSettings, vocabulary_size: int) -> nn.Module:
    settings = sized(settings, vocabulary_size)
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
    trainer = settings.trainer.model_copy(
        update={"max_steps": settings.trainer.timed_steps or settings.trainer.max_steps}
    )
    if settings.compare:  # Its report draws validation curves. More points change no number, so they rename no run.
        points = min(trainer.max_steps // 100, MOST_CURVE_POINTS)
        trainer = trainer.model_copy(update={"evaluations": max(trainer.evaluations, points)})
    return Learner(model, batches, settings.optim, trainer, settings.seed)


def build_logger(settings: TrainSettings, folder: Path) -> Any:
    """A logger that writes files does so in the run's folder, unless it is told otherwise."""
    if settings.logger is None:
        return None
    arguments = dict(settings.logger)
    if "save_dir" in inspect.signature(user_code.load(arguments["_target_"])).parameters:
        arguments.setdefault("save_dir", str(folder))
    return hydra.utils.instantiate(arguments, _convert_="all")

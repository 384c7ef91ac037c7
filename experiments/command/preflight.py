"""What is checked before a run starts: its devices, its size, and the user's own model and logger."""

import torch

from ..analysis.variants import Variant
from ..errors import SeesLaterTokens, UserError
from ..settings import TrainSettings
from ..training import architecture, hardware
from ..training.memory import least_training_bytes
from . import assembly, user_code


def check_options(settings: TrainSettings, alone: bool) -> None:
    """What holds on any machine."""
    trainer = settings.trainer
    if trainer.devices > 1 and not alone:
        raise UserError(f"a sweep takes one device a job, got trainer.devices={trainer.devices}. Train that run alone.")
    if settings.data.batch_size % trainer.devices:
        raise UserError(f"trainer.devices={trainer.devices} must divide data.batch_size={settings.data.batch_size}.")
    timing = trainer.time_budget, trainer.timed_steps
    if any(timing) and not (alone and all(timing)):  # With both, a single run repeats one of such a comparison.
        raise UserError("Leave out trainer.time_budget and trainer.timed_steps. compare.equal=time sets them.")
    hardware.check_slurm(trainer)
    if settings.logger is not None:
        from lightning.pytorch.loggers import Logger

        if "_target_" not in settings.logger:
            raise UserError("logger needs a _target_, such as lightning.pytorch.loggers.CSVLogger.")
        target = user_code.load(settings.logger["_target_"])
        if isinstance(target, type) and not issubclass(target, Logger):
            raise UserError(f"{settings.logger['_target_']} is not a Lightning logger.")


def check_here(settings: TrainSettings, gpu: int = 0) -> None:
    """On the machine that trains."""
    hardware.check_accelerator(settings.trainer)
    if problem := memory_problem(settings, gpu):
        raise UserError(problem)
    check_architecture(settings, torch.device(f"cuda:{gpu}" if hardware.on_cuda(settings.trainer) else "cpu"))


def memory_problem(settings: TrainSettings, gpu: int = 0) -> str | None:
    vocabulary_size = assembly.corpus_for(settings).vocabulary_size
    settings = assembly.sized(settings, vocabulary_size)
    model, needed = settings.model, least_training_bytes(settings, vocabulary_size)
    if needed <= (available := hardware.memory_bytes(settings.trainer, gpu)):
        return None
    options = settings.ordering.arguments if settings.ordering.is_ours else {}
    keys = [f"ordering.{key}={value}" for key, value in options.items() if value is not None]
    keys.append(f"data.batch_size={settings.data.batch_size}")
    return (
        f"model.depth={model.depth} and model.dim={model.dim}, with {', '.join(keys)} and "
        f"a vocabulary of {vocabulary_size:,}, need at least {needed / 1e9:,.1f} GB of memory to train. "
        f"This machine has {available / 1e9:,.1f} GB."
    )


def check_architecture(settings: TrainSettings, device: torch.device) -> None:
    """An ordering or a norm of the user's can look ahead as well as an architecture can."""
    if not settings.has_other_code:
        return
    size = assembly.corpus_for(settings).vocabulary_size
    try:
        with user_code.exit_as_error():
            architecture.check(assembly.build_model(settings, size), size, settings.data.context, device)
    except Exception as error:  # The user's code may raise anything.
        where = Variant(settings.ordering.name, settings.norm.name).name
        if settings.architecture:
            where = f"architecture={settings.architecture.name} with {where}"
        elif not isinstance(error, SeesLaterTokens):  # Training meets it too, and then only that run fails.
            return
        raise UserError(f"{where}: {user_code.describe(error)}") from error

"""A lower bound on a run's memory. It uses sizes alone, because building a deep model takes minutes."""

from typing import Any

from blocks import GatedStreams, HyperConnections, IdentityHyperConnections, ManifoldHyperConnections
from blocks.streams.gated import rank_for

from ..settings import WITH_OPTIONS, TrainSettings


def least_training_bytes(settings: TrainSettings, vocabulary_size: int) -> int:
    """For one device."""
    model, ordering, trainer = settings.model, settings.ordering, settings.trainer
    ff_dim = model.ff_dim or 4 * model.dim
    steps, block_weights, block_kept = 2, (4 * model.dim + 2 * ff_dim) * model.dim, 5 * model.dim + ff_dim
    if settings.architecture:  # Only one step with one square matrix in each block is assumed.
        steps, block_weights, block_kept = 1, model.dim**2, model.dim
    if ordering.is_ours and ordering.name in WITH_OPTIONS:
        step_weights, step_kept = _design_sizes(WITH_OPTIONS[ordering.name](**ordering.arguments), model.dim)
        block_weights, block_kept = block_weights + steps * step_weights, block_kept + steps * step_kept

    weights = model.depth * block_weights + vocabulary_size * model.dim
    kept_for_each_token = model.depth * block_kept + 2 * vocabulary_size
    tokens = settings.data.batch_size // trainer.devices * settings.data.context
    itemsize = 2 if trainer.precision == "bf16-mixed" else 4
    copies = 3 if settings.optim.name == "muon" else 4  # A weight, its gradient, and one or two moments.
    return 4 * copies * weights + itemsize * tokens * kept_for_each_token


def _design_sizes(design: Any, dim: int) -> tuple[int, int]:
    """The weights that a design adds to one step, and the numbers that it keeps there for each token."""
    match design:
        case HyperConnections(streams=n):
            return (n + 2) * (dim + n), n * (dim + n)
        case ManifoldHyperConnections(streams=n):
            return n * (n + 2) * n * dim, n * (dim + n)
        case IdentityHyperConnections(streams=n):
            return 2 * n * n * dim, n * dim
        case GatedStreams(streams=n, rank=rank):
            return (2 * (rank or rank_for(dim)) + n) * n * dim, n * dim
    return 0, 0

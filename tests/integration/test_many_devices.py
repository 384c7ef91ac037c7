"""What a large run does to a model, as far as one process can show it: compiled blocks, and DataParallel's replicas."""

import copy
import importlib

import pytest
import torch
from conversion.pretraining_models import Chat, Titan, with_every_weight
from helpers import disturb, sampled, seeded, with_gradients
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import blocks

IDS = torch.randint(20, (3, 5), generator=torch.Generator().manual_seed(0))
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
GROUPS = blocks.AttentionResiduals(group=3)


def rewired(kind, ordering, **options):
    return with_every_weight(blocks.rewire(seeded(kind), ordering, example=(IDS,), **options))


@pytest.fixture
def backend():
    """It runs a graph as it is, and counts them."""

    def counting(graph, inputs):
        counting.graphs += 1
        return graph.forward

    torch.compiler.reset()
    counting.graphs = 0
    return counting


def train_and_validate(model, eager, x, sizes):
    """With `fullgraph`, passing PyTorch's limit of eight graphs raises an error."""
    weights = [[own for own in version.parameters() if own.requires_grad] for version in (model, eager)]
    assert_close(with_gradients(model(x), weights[0]), with_gradients(eager(x), weights[1]), **CLOSE)
    with torch.no_grad():
        for size in sizes:
            assert_close(model.eval()(x[:size]), eager(x[:size]), **CLOSE)


@pytest.mark.slow
@pytest.mark.usefixtures("short_sinkhorn")
@pytest.mark.parametrize("ordering", sampled(["ihc", "hc", "mhc", "gated", "attnres", GROUPS], "ihc"), ids=str)
@pytest.mark.parametrize("checkpoint", sampled(["outside", "inside"], "outside"))
def test_compiled_blocks_train_and_validate_on_shorter_batches(ordering, checkpoint, backend, monkeypatch):
    monkeypatch.setattr("conversion.pretraining_models.DEPTH", 8)
    eager = rewired(Titan, ordering)
    model = copy.deepcopy(eager)
    for name, layer in model.layers.items():
        model.layers[name] = checkpoint_wrapper(layer)
        (layer if checkpoint == "outside" else model.layers[name]).compile(backend=backend, fullgraph=True)
    train_and_validate(model, eager, IDS, (3, 2, 1) if checkpoint == "outside" else (3, 2))
    if ordering == "ihc":  # For the first block, the last, and all the others.
        assert backend.graphs == 3 * (4 if checkpoint == "outside" else 2)


@pytest.mark.slow
@pytest.mark.parametrize("group", sampled([1, 2, 3, 5], 3))
def test_the_compiled_blocks_of_a_stack_share_graphs_under_any_group(group, backend):
    eager = disturb(blocks.TransformerStack(16, 2, 8, blocks.AttentionResiduals(group=group)), 0.1)
    model = copy.deepcopy(eager)
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    train_and_validate(model, eager, torch.randn(3, 5, 16), (3, 2, 1))


@pytest.mark.slow
@pytest.mark.parametrize("ordering", sampled(["ihc", GROUPS], GROUPS), ids=str)
def test_compiled_and_eager_blocks_take_turns(ordering, backend):
    eager = rewired(Titan, ordering)
    model = copy.deepcopy(eager)
    for name in "13":
        model.layers[name].compile(backend="aot_eager", fullgraph=True)
    train_and_validate(model, eager, IDS, ())


@pytest.mark.slow
def test_48_compiled_sublayers_in_groups_of_6_keep_little_more_than_their_sources(backend):
    def kept(ordering):
        """For the backward pass, as a number of streams."""
        torch.compiler.reset()
        stack, sizes, state = blocks.TransformerStack(16, 2, 24, ordering), {}, torch.randn(8, 4, 16)

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            for block in stack.blocks:
                state = torch.compile(block, backend="aot_eager", fullgraph=True)(state)
        return sum(sizes.values()) / (8 * 4 * 16 * 4), state.shape

    (grouped, shape), (plain, _) = kept(blocks.AttentionResiduals(group=6)), kept("pre")
    assert shape == (1, 9, 8, 4, 16)
    assert grouped - plain < sum(range(1, 49)) / 4  # States with a row for each sublayer have that sum of rows.


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_half_of_the_blocks_are_not_taken_for_groups_of_two(compiled, backend):
    stack = blocks.TransformerStack(16, 2, 4, blocks.AttentionResiduals(group=2))
    del stack.blocks[2:]
    with pytest.raises(ValueError, match="Expected the previous wrapper's state"):
        (torch.compile(stack, backend=backend) if compiled else stack)(torch.randn(2, 5, 16))


class Gemma(Titan):
    """Its first block has norms on its branches."""

    def __init__(self):
        super().__init__()
        self.layers["0"].wo = torch.nn.Sequential(self.layers["0"].wo, torch.nn.RMSNorm(16, 1e-5))


@pytest.mark.parametrize("kind", [Titan, Chat, Gemma])
@pytest.mark.parametrize("ordering, norm", [("mhc", None), ("post", None), ("sandwich", None), ("pre", "layer")])
def test_a_replica_of_data_parallel_uses_only_its_own_modules(kind, ordering, norm, monkeypatch):
    """Copies stand in for those between GPUs, and the original's weights are then spoilt."""
    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(
        replicating, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[own.clone() for own in tensors]]
    )
    model = rewired(kind, ordering, norm=norm)
    twin, (replica,) = copy.deepcopy(model), replicating.replicate(model, [0])
    for parameter in model.parameters():
        parameter.data = torch.full_like(parameter, torch.nan)
    weights = [[own for own in version.parameters() if own.requires_grad] for version in (model, twin)]
    assert_close(with_gradients(replica(IDS), weights[0]), with_gradients(twin(IDS), weights[1]))
    model.load_state_dict(twin.state_dict())
    assert torch.equal(model(IDS), twin(IDS))

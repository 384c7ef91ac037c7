"""Two CPU processes over loopback. Each runs `check_rank`."""

import copy

import pytest
import torch
from helpers import DESIGNS, disturb, finish, inputs, kernel_calls, oracle, randomize, start_python
from torch import distributed
from torch.testing import assert_close

import blocks


def check_data_parallel(wrap, whole):
    torch.manual_seed(0)
    alone = randomize(blocks.TransformerStack(16, 2, 4, "mix"))
    (x, upstream), rank = torch.randn(2, 4, 5, 16), distributed.get_rank()
    shared = wrap(copy.deepcopy(alone))
    with kernel_calls() as calls:
        shared(x[rank::2]).backward(upstream[rank::2])
    assert calls == ["forward"] * 9 + ["backward"] * 9
    for norm in alone.modules():
        norm.backend = "reference"
    alone(x).backward(upstream / 2)
    assert_close([whole(p.grad) for p in shared.parameters()], [p.grad for p in alone.parameters()])


def check_design(ordering, wrap, whole):
    torch.manual_seed(0)
    alone = disturb(blocks.TransformerStack(16, 2, 2, ordering), 0.1)
    (x, upstream), rank = torch.randn(2, 4, 5, 16), distributed.get_rank()
    shared = wrap(copy.deepcopy(alone))
    for _ in range(2):  # DDP finds an unused parameter only in the second pass.
        shared(x[rank::2]).backward(upstream[rank::2])
    alone(x).backward(upstream)
    found = [whole(p.grad) for p in shared.parameters()]
    assert_close(found, [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-4)


def check_sharded_start(ordering, shard):
    """FSDP2's recipe: build on the meta device, shard, and only then initialise."""
    late = shard(blocks.TransformerStack(16, 2, 2, ordering, device="meta")).to_empty(device="cpu")
    early = blocks.TransformerStack(16, 2, 2, ordering)
    for stack in late, early:
        torch.manual_seed(0)
        for module in stack.modules():
            if "streams" in type(module).__module__:
                getattr(module, "reset_parameters", lambda: None)()
    for name, parameter in late.named_parameters():
        if "design." in name and "design.norm" not in name:
            assert torch.equal(parameter.full_tensor(), early.get_parameter(name))


def check_split_features(mesh):
    """Each rank gets the whole result, as from PyTorch's norms."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor

    x, upstream = torch.randn(2, 4, 6, 16)
    spreads = [distribute_tensor(x, mesh, [Shard(axis)]) for axis in (2, -1, 1)]
    spreads.append(DTensor.from_local(x / 2, mesh, [Partial()]))
    for name, shape in ("LayerNorm", 16), ("RMSNorm", 16), ("LayerNorm", (6, 16)):
        theirs, ours = randomize(getattr(torch.nn, name)(shape)), getattr(blocks, name)(shape)
        ours.load_state_dict(theirs.state_dict())
        distribute_module(ours, mesh)
        whole = x.clone().requires_grad_()
        expected = theirs(whole)
        gradients = torch.autograd.grad(expected, [whole, theirs.weight], upstream)
        for spread in spreads if shape != 16 else spreads[:2] + spreads[3:]:
            y = ours(spread.requires_grad_())
            assert y.placements == (Replicate(),)
            assert_close(y.to_local(), expected)
            found = torch.autograd.grad(y, [spread, ours.weight], distribute_tensor(upstream, mesh, [Shard(2)]))
            assert_close([gradient.full_tensor() for gradient in found], list(gradients))


def check_rank(rank, store):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def shard(stack):
        for module in *stack.blocks, stack:
            fully_shard(module, mesh=mesh)
        return stack

    check_data_parallel(torch.nn.parallel.DistributedDataParallel, lambda gradient: gradient)
    check_data_parallel(shard, lambda gradient: gradient.full_tensor())
    for ordering in DESIGNS:
        check_design(ordering, torch.nn.parallel.DistributedDataParallel, lambda gradient: gradient)
        check_design(ordering, shard, lambda gradient: gradient.full_tensor())
        check_sharded_start(ordering, shard)

    tensors, upstream = inputs(2, 6, 16), torch.randn(2, 6, 16)
    places = [Shard(1), Shard(1), Replicate(), Replicate(), Shard(1)]
    *spread, spread_upstream = (
        distribute_tensor(t, mesh, [p]) for t, p in zip([*tensors, upstream], places, strict=True)
    )
    for center in True, False:
        y, expected = blocks.add_norm(*spread, center=center)[0], oracle(*tensors, center=center)
        gradients = torch.autograd.grad(y, spread, spread_upstream)
        assert y.placements == gradients[0].placements == (Shard(1),)
        assert_close(
            [t.full_tensor() for t in (y, *gradients)], [expected, *torch.autograd.grad(expected, tensors, upstream)]
        )
    check_split_features(mesh)
    distributed.barrier()
    distributed.destroy_process_group()
    print("checked")


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor(tmp_path):
    code = "import sys, test_distributed; test_distributed.check_rank(*sys.argv[1:])"
    for process in [start_python(code, rank, tmp_path / "store") for rank in range(2)]:
        assert "checked" in finish(process)

"""Two CPU processes over loopback. Each runs `check_rank`."""

import copy

import pytest
import torch
from helpers import finish, inputs, kernel_calls, oracle, randomize, start_python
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
    distributed.barrier()
    distributed.destroy_process_group()
    print("checked")


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor(tmp_path):
    code = "import sys, test_distributed; test_distributed.check_rank(*sys.argv[1:])"
    for process in [start_python(code, rank, tmp_path / "store") for rank in range(2)]:
        assert "checked" in finish(process)

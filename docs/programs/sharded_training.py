"""A script in the style of torchtitan. Run it as `torchrun --nproc-per-node 4 docs/programs/sharded_training.py`."""

from pathlib import Path

import torch
from gpt import batch
from titan import Llama, plan
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Shard, init_device_mesh
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn import functional as F

import blocks


def build(mesh: DeviceMesh) -> tuple[nn.Module, torch.optim.Optimizer]:
    example = batch()[0]
    with torch.device("meta"):
        model = Llama()
    blocks.rewire(model, "ihc", example=(example,))
    parallelize_module(model, mesh["tp"], plan())
    blocks.parallelize(model, mesh["tp"], Shard(1))
    for number, layer in enumerate(model.layers):
        layer.compile(fullgraph=True)
        model.layers[number] = fully_shard(checkpoint_wrapper(layer), mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    model.to_empty(device="cpu")
    torch.manual_seed(distributed.get_rank())
    model.init_weights()
    return model, optimizer_for(model)


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    ours = dict(blocks.residual_parameters(model))
    theirs = [own for name, own in model.named_parameters() if name not in ours]
    groups = [{"params": theirs, "weight_decay": 0.1}, {"params": list(ours.values()), "weight_decay": 0}]
    return torch.optim.AdamW(groups, lr=0.003)


def step(model: nn.Module, optimizer: torch.optim.Optimizer, number: int, part: int = 0, parts: int = 1) -> float:
    torch.manual_seed(number)
    ids, targets = (own.chunk(parts)[part] for own in batch())
    loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(
    mesh: DeviceMesh, model: nn.Module, optimizer: torch.optim.Optimizer, folder: Path, steps: int
) -> list[float]:
    """Goes on from the checkpoint in the folder, if there is one. Returns this rank's losses."""
    done = torch.zeros((), dtype=torch.long)
    if folder.exists():
        weights, moments = get_state_dict(model, optimizer)
        checkpoint.load({"model": weights, "optimizer": moments, "done": done}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    place = mesh["dp"].get_local_rank(), mesh["dp"].size()
    losses = [step(model, optimizer, int(done) + number, *place) for number in range(steps)]
    weights, moments = get_state_dict(model, optimizer)
    checkpoint.save({"model": weights, "optimizer": moments, "done": done + steps}, checkpoint_id=folder)
    return losses


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    losses = train(mesh, *build(mesh), Path("checkpoint"), steps=30)
    print(f"The loss on rank {distributed.get_rank()} went from {losses[0]:.3f} to {losses[-1]:.3f} nats.")
    distributed.destroy_process_group()

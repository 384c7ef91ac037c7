"""A script in the style of torchtitan. Run it as `torchrun --nproc-per-node 2 docs/programs/sharded_training.py`."""

import torch
from gpt import GPT, batch, train
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import blocks

if not distributed.is_initialized():
    distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
torch.manual_seed(distributed.get_rank())

example = batch()[0]
with torch.device("meta"):
    model = GPT()
blocks.rewire(model, "ihc", example=(example,))
for module in *model.layers, model:
    fully_shard(module, mesh=mesh)
model.to_empty(device="cpu")
model.init_weights()

loss = train(model, [torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)])
checkpoint.save(model.state_dict(), checkpoint_id="checkpoint")
print(f"The loss on rank {distributed.get_rank()} is {loss:.3f} nats.")
distributed.destroy_process_group()

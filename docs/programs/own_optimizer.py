"""A script in the style of nanochat. Run it as `torchrun --nproc-per-node 8 docs/programs/own_optimizer.py`."""

import torch
from gpt import GPT, batch, train
from split_adamw import SplitAdamW
from torch import distributed

import blocks

if not distributed.is_initialized():
    distributed.init_process_group("gloo")

torch.manual_seed(0)
model = GPT()
theirs = list(model.parameters())
blocks.rewire(model, "ihc", example=(batch()[0],))
optimizers = [SplitAdamW(theirs, lr=0.005)]

ours = [own for _, own in blocks.residual_parameters(model)]
optimizers.append(torch.optim.AdamW(ours, lr=0.005, weight_decay=0))


@optimizers[-1].register_step_pre_hook
def average_gradients(*_: object) -> None:
    for own in ours:
        distributed.all_reduce(own.grad.div_(distributed.get_world_size()))


torch.manual_seed(distributed.get_rank())
loss = train(model, optimizers)
print(f"The loss on rank {distributed.get_rank()} is {loss:.3f} nats.")

"""A script in the style of nanoGPT and nanochat, under a design. Run it as `python docs/programs/plain_training.py`."""

import torch
from gpt import GPT, batch, train

import blocks

torch.manual_seed(0)
model = GPT()
blocks.rewire(model, "ihc", example=(batch()[0],))

ours = dict(blocks.residual_parameters(model))
matrices = [own for name, own in model.layers.named_parameters("layers") if name not in ours]
muon = torch.optim.Muon(matrices, lr=0.02)
adamw = torch.optim.AdamW([model.words.weight, model.places.weight, model.head.weight], lr=0.02)
adamw.add_param_group({"params": list(ours.values()), "lr": 0.005, "weight_decay": 0})

loss = train(model, [muon, adamw])
torch.save(model.state_dict(), "model.pt")

reloaded = GPT()
blocks.rewire(reloaded, "ihc", example=(batch()[0],))
reloaded.load_state_dict(torch.load("model.pt"))
print(f"The loss is {loss:.3f} nats.")

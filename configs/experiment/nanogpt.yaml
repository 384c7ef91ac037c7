# @package _global_
# nanoGPT's CPU recipe. Its published validation loss on Tiny Shakespeare is 1.88.
defaults:
  - /training@_global_
  - override /hydra/launcher: cores
  - override /ordering: pre
  - _self_

data:
  context: 64
  batch_size: 12
  val_tokens: null
model:
  dim: 128
  depth: 4
  activation: gelu
  init: gpt2
  embed_std: 0.02
  bias: false
  tie_head: true
optim:
  warmup_steps: 100
  final_lr_fraction: 0.1
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip: 1.0
trainer:
  max_steps: 2000
  evaluations: 1

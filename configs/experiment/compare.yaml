# @package _global_
# A recipe in which depth is at work: four blocks beat one, and a table of character triples.
defaults:
  - train
  - _self_

data:
  batch_size: 24
model:
  dim: 32
  heads: 2
  depth: 4
  ff_dim: 2x
  bias: false
  positions: rotary
  rotary_base: 100.0
optim:
  lr: 6.0e-3
  betas: [0.9, 0.95]
  warmup_steps: 30
  schedule: linear
  hold_fraction: 0.5
  final_lr_fraction: 0.0
trainer:
  max_steps: 400
  evaluations: 1
compare:
  seeds: 5
  pilot_seeds: 2
  equal: steps
  tune: null
  variants: null
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      ordering: post,pre
      norm: tag(usual,choice(layer,rms))  # A model with a norm of its own leaves out a list that has this tag.

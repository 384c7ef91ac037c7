# What every experiment that trains starts from. docs/experiments.md explains each key.
task: train
data:
  path: ???
  val_path: null
  dtype: null
  context: 32
  batch_size: 16
  val_tokens: 8192
model:
  dim: 64
  heads: 4
  depth: 6
  ff_dim: null
  parameters: null
  activation: relu
  positions: learned
  rotary_base: 10000.0
  init: xavier
  embed_std: 1.0
  bias: true
  tie_head: false
  qk_norm: false
  dropout: 0.0
  eps: 1.0e-5
  backend: auto
optim:
  name: adamw
  lr: 1.0e-3
  warmup_steps: 0
  schedule: cosine
  hold_fraction: 0.0
  final_lr_fraction: 1.0
  betas: [0.9, 0.999]
  weight_decay: 0.0
  clip: null
  design_lr_scale: 1.0
trainer:
  max_steps: 150
  evaluations: 2
  diagnostics: true
  accelerator: cpu
  devices: 1
  precision: 32-true
  compile: false
  threads: null
  checkpoint_seconds: 30
  keep_checkpoints: false
report:
  baseline: null
  across: null
  margin: 0.02
  runs: null
  columns: null
  encoding: null

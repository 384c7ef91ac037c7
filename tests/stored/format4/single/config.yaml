# addnorm run attnres-layer-9c523d063c2581bc
task: train
ordering:
  name: attnres
  group: 2
norm:
  name: layer
architecture: null
logger: null
compare: null
seed: 0
out: single
report:
  baseline: null
  margin: 0.02
  across: null
  runs: null
  columns: null
  encoding: null
data:
  path: book.txt
  val_path: null
  dtype: null
  context: 8
  batch_size: 16
  val_tokens: 8192
model:
  dim: 8
  heads: 2
  depth: 2
  ff_dim: 8
  parameters: null
  activation: gelu
  positions: learned
  rotary_base: 10000.0
  init: xavier
  embed_std: 1.0
  bias: true
  tie_head: false
  qk_norm: false
  dropout: 0.0
  eps: 1.0e-05
  backend: auto
optim:
  name: adamw
  lr: 0.01
  warmup_steps: 5
  schedule: cosine
  hold_fraction: 0.0
  final_lr_fraction: 1.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  clip: null
  design_lr_scale: 1.0
trainer:
  max_steps: 40
  evaluations: 2
  diagnostics: true
  accelerator: cpu
  devices: 1
  precision: 32-true
  compile: false
  threads: null
  checkpoint_seconds: 30.0
  keep_checkpoints: false

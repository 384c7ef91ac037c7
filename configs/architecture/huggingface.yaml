# @package _global_
# A family of transformers, rewired to the run's ordering. A further key, such as +architecture.num_key_value_heads=1,
# goes to the family's config.
defaults:
  - override /norm: own

architecture:
  _target_: blocks.experiments.huggingface.build
  family: llama
  heads: ${model.heads}
  ff_dim: ${model.ff_dim}

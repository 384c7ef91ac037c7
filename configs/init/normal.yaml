# @package _global_
# All weights and embeddings from normal(0.02), as in most large language models.
model:
  init: normal
  embed_std: 0.02

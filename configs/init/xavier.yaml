# @package _global_
# Xavier weights, and embeddings of deviation 1.
model:
  init: xavier
  embed_std: 1.0

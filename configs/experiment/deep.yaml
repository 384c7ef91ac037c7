# @package _global_
# Twelve blocks on a text that is large enough to be seen once, at about 12 tokens for each of pre-LN's parameters.
defaults:
  - compare
  - _self_

data:
  path: python:library
  batch_size: 32
  val_tokens: 65536
model:
  depth: 12
optim:
  warmup_steps: 100
  weight_decay: 0.1
  clip: 1.0
trainer:
  max_steps: 1200
compare:
  tune: init

hydra:
  sweeper:
    params:
      ordering: pre,sandwich,scaled_pre,deepnorm,attnres,hc,mhc,ihc
      norm: tag(usual,choice(rms))
      +init: normal,xavier

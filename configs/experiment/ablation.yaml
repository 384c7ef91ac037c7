# @package _global_
defaults:
  - train
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      ordering: post,pre
      norm: tag(usual,choice(layer,rms))
      optim.lr: 1e-3,3e-3,1e-2

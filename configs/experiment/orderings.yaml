# @package _global_
defaults:
  - train
  - _self_

model:
  depth: 12

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: 0,1,2
      model.init: xavier,normal
      ordering: post,pre,sandwich,branch,deepnorm,mix,scaled_pre,rezero
      optim.lr: 3e-4,1e-3,3e-3,1e-2

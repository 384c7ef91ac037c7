# @package _global_
defaults:
  - /training@_global_
  - _self_

task: papers
data:
  path: null
optim:
  lr: 3.0e-3
papers:
  seeds: 3
  depths: [6, 12, 25, 50, 100]

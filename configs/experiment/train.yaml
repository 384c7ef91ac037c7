# @package _global_
defaults:
  - /training@_global_
  - override /hydra/launcher: cores
  - _self_

data:
  path: null

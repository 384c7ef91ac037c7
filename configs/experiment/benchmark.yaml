# @package _global_
defaults:
  - /benchmark: quick
  - _self_

task: benchmark

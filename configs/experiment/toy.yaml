# @package _global_
task: toy
toy:
  eps: 1.0e-5

# @package _global_
task: report
report:
  baseline: null

hydra:
  run:
    dir: .  # So that a misspelt out= makes no folder.

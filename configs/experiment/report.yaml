# @package _global_
task: report
out: ???
report:
  baseline: null

hydra:
  run:
    dir: .  # So that a misspelt out= makes no folder.

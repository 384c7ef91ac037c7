# @package _global_
task: report
report:
  baseline: null
  margin: null  # The sweep's own, or else 0.02.
  runs: null

hydra:
  run:
    dir: .  # So that a misspelt out= makes no folder.

# @package _global_
task: report
report:
  baseline: null
  margin: null  # The sweep's own, or else 0.02.
  across: null  # The sweep's own. [] is none.
  runs: null
  columns: null
  encoding: null

hydra:
  run:
    dir: .  # So that a misspelt out= makes no folder.

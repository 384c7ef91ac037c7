defaults:
  - quick
  - _self_

tables: [verdicts]

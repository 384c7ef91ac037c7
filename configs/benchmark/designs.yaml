defaults:
  - quick
  - _self_

tables: [designs]

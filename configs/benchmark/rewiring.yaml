defaults:
  - quick
  - _self_

tables: [rewiring]

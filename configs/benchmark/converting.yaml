defaults:
  - quick
  - _self_

tables: [converting]

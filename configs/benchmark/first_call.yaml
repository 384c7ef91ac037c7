defaults:
  - quick
  - _self_

tables: [first_call]

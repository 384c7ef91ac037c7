defaults:
  - quick
  - _self_

tables: [compiling]
operations: [post_norm_residual, rms_norm]

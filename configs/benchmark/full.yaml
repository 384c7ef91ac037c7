defaults:
  - quick
  - _self_

shapes: [[1, 768], [512, 32], [2048, 16], [8192, 64],
         [768, 128], [512, 768], [4096, 768], [4096, 4096], [2048, 1000], [4096, 200]]
dtypes: [float32, bfloat16]
operations: [post_norm_residual, layer_norm, add_rms_norm, rms_norm]
compiled_block: true

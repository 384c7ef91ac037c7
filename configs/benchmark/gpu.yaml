defaults:
  - full
  - _self_

tables: [norms, designs]
device: cuda
shapes: [[1, 768], [512, 768], [16384, 1024], [16384, 2048], [16384, 4096], [16384, 8192], [16384, 16384]]
dtypes: [bfloat16]
allocators: [default]

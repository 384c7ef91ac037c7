tables: [norms, compiling, first_call]
device: cpu
shapes: [[1, 768], [512, 768], [4096, 768]]
dtypes: [float32]
operations: [post_norm_residual]
allocators: [default, kept]
compile: true
compiled_block: false
rounds: 15
processes: 1

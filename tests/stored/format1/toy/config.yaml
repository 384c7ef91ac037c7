task: toy
ordering:
  name: sandwich
norm:
  name: rms
seed: 0
out: toy
toy:
  eps: 1.0e-05

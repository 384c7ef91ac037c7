# The options added since the first release, by group and name. A user's own file of the same name wins over one of
# these, which is why they are not files themselves: Hydra would find ours first.
experiment:
  # A recipe in which depth is at work: four blocks beat one, and a table of character triples.
  compare:
    defaults:
      - train
      - _self_
    data:
      batch_size: 24
    model:
      dim: 32
      heads: 2
      depth: 4
      ff_dim: 64
      bias: false
      positions: rotary
      rotary_base: 100.0
    optim:
      lr: 6.0e-3
      betas: [0.9, 0.95]
      warmup_steps: 30
      schedule: linear
      hold_fraction: 0.5
      final_lr_fraction: 0.0
    trainer:
      max_steps: 400
      evaluations: 1
    compare:
      seeds: 5
      pilot_seeds: 2
    hydra:
      mode: MULTIRUN
      sweeper:
        params:
          ordering: post,pre
          norm: layer,rms

  designs:
    defaults:
      - compare
      - _self_
    hydra:
      sweeper:
        params:
          ordering: post,pre,sandwich,branch,deepnorm,mix,scaled_pre,rezero,parallel,hc,mhc,attnres,gated
          norm: layer
          model.depth: 2,6

benchmark:
  designs:
    defaults:
      - quick
      - _self_
    tables: [designs]

ordering:
  parallel:
    name: parallel
  hc:
    name: hc
    streams: 4
  mhc:
    name: mhc
    streams: 4
  attnres:
    name: attnres
    group: 1
  gated:
    name: gated
    streams: 4

norm:
  rms1p:
    name: rms1p

architecture:
  transformer:  # Our own model, for a sweep beside a user's.
    name: transformer

logger:
  tensorboard:
    _target_: lightning.pytorch.loggers.TensorBoardLogger
    name: tensorboard
    version: ""
    default_hp_metric: false

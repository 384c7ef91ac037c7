hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
    subdir: ${run_name:}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: "addnorm: run and compare the Transformer's Add & Norm.\n\n  addnorm\
      \                                    the toy: eight tokens through one Add &\
      \ Norm\n  addnorm experiment=train ordering=pre      train one character-level\
      \ language model\n  addnorm experiment=ablation                post-LN and pre-LN,\
      \ LayerNorm and RMSNorm, with a report\n  addnorm experiment=orderings out=lab\
      \       all eight orderings; the same command resumes it\n  addnorm experiment=report\
      \ out=lab          rebuild a sweep's report\n  addnorm experiment=papers   \
      \               measure the papers' claims\n  addnorm experiment=nanogpt data.path=FILE\
      \  nanoGPT's CPU recipe\n  addnorm experiment=benchmark               speed,\
      \ accuracy and memory beside PyTorch's\n\nA comma list sweeps any key: addnorm\
      \ experiment=train ordering=post,pre optim.lr=1e-3,3e-3 seed=0,1,2\ndata.path=FILE\
      \ takes your own UTF-8 text, and out=FOLDER says where results go.\n\n$APP_CONFIG_GROUPS\n\
      This experiment's keys (for another's: addnorm experiment=train --help):\n\n\
      $CONFIG\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    sweep:
      _target_: blocks.experiments.sweep.Sweep
  output_subdir: null
  overrides:
    hydra:
    - hydra/launcher=basic
    - hydra.mode=MULTIRUN
    task:
    - experiment=train
    - data.path='book.txt'
    - data.context=8
    - model.dim=8
    - model.heads=2
    - model.depth=2
    - trainer.max_steps=40
    - ordering=pre,leaky
    - optim.lr=1e-2,3e-2
    - seed=0,1
    - optim.warmup_steps=5
    - optim.final_lr_fraction=0.5
    - trainer.checkpoint_seconds=0
    - out='sweep'
  job:
    name: cli
    chdir: null
    override_dirname: data.context=8,data.path='book.txt',experiment=train,model.depth=2,model.dim=8,model.heads=2,optim.final_lr_fraction=0.5,optim.lr=1e-2,3e-2,optim.warmup_steps=5,ordering=pre,leaky,out='sweep',seed=0,1,trainer.checkpoint_seconds=0,trainer.max_steps=40
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /lab
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /blocks/configs
      schema: file
      provider: main
    - path: /lab/mine
      schema: file
      provider: command-line
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      experiment: train
      norm: layer
      ordering: post
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
out: sweep
ordering:
  name: post
norm:
  name: layer
task: train
data:
  path: book.txt
  context: 8
  batch_size: 16
  val_tokens: 8192
model:
  dim: 8
  heads: 2
  depth: 2
  ff_dim: null
  activation: relu
  init: xavier
  embed_std: 1.0
  bias: true
  tie_head: false
  qk_norm: false
  dropout: 0.0
  eps: 1.0e-05
  backend: auto
optim:
  lr: 0.001
  warmup_steps: 5
  final_lr_fraction: 0.5
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  clip: null
trainer:
  max_steps: 40
  evaluations: 2
  diagnostics: true
  accelerator: cpu
  devices: 1
  precision: 32-true
  threads: null
  checkpoint_seconds: 0
report:
  baseline: null

defaults:
  - _self_
  - ordering: post
  - norm: layer
  - architecture: null
  - logger: null
  - experiment: toy
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
out: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}

hydra:
  output_subdir: null  # Hydra would overwrite a finished run's config before we can refuse.
  run:
    dir: ${out}
  sweep:
    dir: ${out}
    subdir: ${run_name:}
  callbacks:
    sweep:
      _target_: blocks.experiments.command.sweep.TakeOver
  help:
    template: |
      addnorm: run and compare the Transformer's Add & Norm.

        addnorm                                    the toy: eight tokens through one Add & Norm
        addnorm experiment=compare                 where should the norm go? Tuned, tested and answered
        addnorm experiment=deep out=lab            the same for the designs, with twelve blocks; the same command resumes it
        addnorm experiment=train ordering=pre      train one character-level language model
        addnorm experiment=ablation                post-LN and pre-LN, LayerNorm and RMSNorm, on a grid of rates
        addnorm experiment=orderings               the stability of eight orderings, on a grid of rates
        addnorm experiment=report out=lab          rebuild a sweep's report
        addnorm experiment=report report.runs=CSV  our statistics for runs trained elsewhere
        addnorm experiment=papers                  measure the papers' claims
        addnorm experiment=nanogpt data.path=FILE  nanoGPT's CPU recipe
        addnorm experiment=benchmark               speed, accuracy and memory beside PyTorch's

      A comma list sweeps any key: addnorm experiment=train ordering=post,pre optim.lr=1e-3,3e-3 seed=0,1,2
      data.path=FILE takes your own UTF-8 text or token ids, and out=FOLDER says where results go.

      The choices for each group of keys:

      $APP_CONFIG_GROUPS
      This experiment's keys (for another's: addnorm experiment=train --help):

      $CONFIG

# @package _global_
defaults:
  - compare
  - _self_

hydra:
  sweeper:
    params:
      ordering: post,pre,sandwich,branch,deepnorm,mix,scaled_pre,rezero,parallel,hc,mhc,ihc,attnres,gated
      norm: tag(usual,choice(layer))
      model.depth: 2,6

name: derf
_target_: idea.Derf
_partial_: true

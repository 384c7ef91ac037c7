name: mine
_target_: idea.Blend
_partial_: true
start: 0.3

name: interpolate
_target_: interpolate.Interpolate
_partial_: true
start: 0.1

name: shortcut
_target_: shortcut.Shortcut
_partial_: true
start: 0.1

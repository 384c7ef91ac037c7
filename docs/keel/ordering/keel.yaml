name: keel
_target_: keel.keel
_partial_: true

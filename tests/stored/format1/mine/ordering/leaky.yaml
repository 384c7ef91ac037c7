name: leaky
_target_: leaky.leaky
_partial_: true
a: 0.9

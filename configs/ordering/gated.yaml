name: gated
streams: 4
rank: null  # dim / 8

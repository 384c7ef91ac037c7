name: hc
streams: 4

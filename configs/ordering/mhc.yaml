name: mhc
streams: 4

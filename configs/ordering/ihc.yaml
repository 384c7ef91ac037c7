name: ihc
streams: 4

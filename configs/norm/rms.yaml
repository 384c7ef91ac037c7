name: rms

name: rms1p

name: scaled_pre

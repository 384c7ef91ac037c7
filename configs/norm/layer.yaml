name: layer

name: deepnorm

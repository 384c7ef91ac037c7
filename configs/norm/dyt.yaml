name: dyt
alpha: 0.5

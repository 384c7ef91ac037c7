name: dyt

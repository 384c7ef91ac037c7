name: parallel

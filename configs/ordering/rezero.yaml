name: rezero

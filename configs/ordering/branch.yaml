name: branch

"""Records of runs, their statistics and the pilot. Nothing here draws a figure or words an answer."""

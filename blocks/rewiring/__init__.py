"""Puts any ordering into a model that already exists. `rewire` is the place to start reading."""

"""Hydra configuration, installed as `blocks.configs`."""

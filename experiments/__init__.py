"""The `addnorm` command and its experiments, installed as `blocks.experiments`."""

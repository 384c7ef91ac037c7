"""Compares what a release stored with what today's code gives."""

import pandas as pd
import torch

# Kernels and processors change the last bits, and 40 steps of training enlarge that.
LOSS_TOLERANCE, OUTPUT_TOLERANCE = 1e-3, 1e-5


def assert_same_table(found, expected, tolerance, but=()):
    expected = pd.read_csv(expected).drop(columns=list(but)).drop(columns=["verdict", "p_holm"], errors="ignore")
    found = pd.read_csv(found).drop(columns=list(but))
    assert list(found)[: len(list(expected))] == list(expected)
    pd.testing.assert_frame_equal(found[list(expected)], expected, rtol=1e-9, atol=tolerance)


def counted_steps(monkeypatch):
    """A list that grows by one with each of the optimizer's steps."""
    steps, step = [], torch.optim.AdamW.step

    def counting(*arguments, **options):
        steps.append(1)
        return step(*arguments, **options)

    monkeypatch.setattr(torch.optim.AdamW, "step", counting)
    return steps

"""Runs the programs in docs/programs, and checks what they are meant to show."""

import runpy

import pytest
import torch
from helpers import ROOT, disturb
from torch.nn import functional as F
from torch.testing import assert_close


def run(name):
    return runpy.run_path(str(ROOT / f"docs/programs/{name}.py"))


@pytest.mark.slow
def test_the_encoder_decoder_learns_to_reverse():
    assert run("reverse")["share_right"] > 0.95


def test_the_own_decoder_decodes_from_its_cache():
    differences = run("own_decoder")["differences"]
    assert len(differences) == 4
    assert max(differences.values()) < 1e-4


@pytest.mark.parametrize("ordering", ["pre", "sandwich"])
def test_the_adaln_zero_block_is_the_papers(ordering):
    def norm(h):
        return F.layer_norm(h, h.shape[-1:])

    names = run("adaln_zero")
    block, x, condition = names["Block"](ordering, 0), names["x"], names["condition"]
    assert torch.equal(block(x, condition), x)
    parts, h = disturb(block).modulation(condition)[:, None].chunk(6, -1), x
    sublayers = [lambda tokens: block.attention(tokens, tokens, tokens)[0], block.mlp]
    for sublayer, (shift, scale, gate) in zip(sublayers, (parts[:3], parts[3:]), strict=True):
        branch = sublayer(norm(h) * (1 + scale) + shift)
        h = h + gate * (norm(branch) if ordering == "sandwich" else branch)
    assert_close(block(x, condition), h)

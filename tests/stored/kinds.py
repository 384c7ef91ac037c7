"""One module of every kind that users can store, and how each is called."""

import torch
from torch import nn

import blocks


class OwnRMSNorm(nn.Module):
    """A model's own class, with one of the three rules for its result's dtype."""

    def __init__(self, rule):
        super().__init__()
        self.weight, self.variance_epsilon, self.rule = nn.Parameter(torch.ones(8)), 1e-6, rule

    def forward(self, x):
        unit = x.float() * (x.float().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
        if self.rule == "input":
            return (self.weight * unit).to(x.dtype)
        return self.weight * unit.to(x.dtype if self.rule == "promoted" else self.weight.dtype)


def format1():
    modules = {
        "LayerNorm": blocks.LayerNorm(8, eps=1e-3),
        "LayerNorm over two axes": blocks.LayerNorm((3, 8), bias=False, backend="reference"),
        "LayerNorm without parameters": blocks.LayerNorm(8, elementwise_affine=False),
        "RMSNorm": blocks.RMSNorm(8),
        "PostNormResidual": blocks.PostNormResidual(8),
        "final_norm": blocks.final_norm(8, "pre", "rms"),
        "wrapper with own terms": blocks.SublayerWrapper(
            8, blocks.Ordering(norm_branch=True, input_scale=0.5, gate=0.3), nn.LayerNorm, residual_scale=2.0
        ),
        "block": blocks.TransformerBlock(8, 2, "rezero", ff_dim=8, dropout=0.1),
        "block with every option": blocks.TransformerBlock(
            8, 2, "sandwich", "dyt", causal=True, ff_dim=4, activation="gelu", init="normal", qk_norm=True, bias=False
        ),
        "stack": blocks.TransformerStack(8, 2, 4, "mix", "rms", ff_dim=4, causal=True),
        "stack without a final norm": blocks.TransformerStack(8, 2, 1, "deepnorm", ff_dim=4),
        "converted LayerNorm": blocks.convert(nn.LayerNorm(8)),
        "converted RMSNorm": blocks.convert(nn.RMSNorm(8)),
        "converted model": blocks.convert(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), OwnRMSNorm("promoted"))),
    }
    for rule in "input", "weight", "promoted":
        modules[f"converted own class, {rule}"] = blocks.convert(OwnRMSNorm(rule))
    for ordering in "post", "pre", "sandwich", "branch", "deepnorm", "mix", "scaled_pre", "rezero":
        for norm in "layer", "rms", "dyt":
            modules[f"wrapper {ordering}/{norm}"] = blocks.SublayerWrapper(8, ordering, norm, layer=1, depth=4)
    return modules


def output(module, x):
    module.eval()
    if isinstance(module, blocks.SublayerWrapper):
        return module(x, torch.sin)
    if isinstance(module, blocks.PostNormResidual):
        return module(x, x.sin())
    if isinstance(module, (blocks.TransformerBlock, blocks.TransformerStack)):
        return module(x, padding_mask=torch.tensor([[False, False, False], [False, False, True]]))
    return module(x)

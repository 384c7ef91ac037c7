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


class GemmaLike(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.zeros(8)), 1e-6

    def forward(self, x):
        return (1 + self.weight) * x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1).contiguous()


class Averaging(blocks.Design):
    """A user's own design."""

    def __init__(self, at):
        super().__init__(at)
        self.share = nn.Parameter(torch.full((at.dim,), 1 / (at.index + 2)))

    def write(self, x, branch):
        return torch.lerp(x, branch, self.share)


def format2():
    def stack(ordering, norm="layer", depth=1, **options):
        return blocks.TransformerStack(8, 2, depth, ordering, norm, ff_dim=4, **options)

    scaled = blocks.Ordering(norm_in=True, norm_branch=True, branch_scale=0.5, layer_scale=0.1, gate=2.0)
    return {
        "hc": stack(blocks.HyperConnections(streams=2)),
        "mhc": stack("mhc", "rms", causal=True, positions="rotary", activation="swiglu", bias=False),
        "attnres": stack("attnres", qk_norm=True),
        "attnres in groups": stack(blocks.AttentionResiduals(group=2), "rms", depth=2, bias=False),
        "gated": stack("gated"),
        "own design": stack(Averaging),
        "parallel": stack("parallel", blocks.DyT(alpha=0.8)),
        "post with rms1p": stack("post", "rms1p"),
        "deepnorm with rms": stack("deepnorm", "rms"),
        "rezero": stack("rezero"),
        "every scale": stack(scaled, drop_path=0.5),
        "a float32 stream": stack("post", stream_dtype=torch.float32, dtype=torch.bfloat16),
        "block with two gates": blocks.TransformerBlock(8, 2, lambda at: blocks.Ordering(gate=at.sublayer), ff_dim=4),
        "wrapper of a design": blocks.SublayerWrapper(8, "mhc", layer=0, depth=1, sublayer=0),
        "converted norms of PyTorch": blocks.convert(nn.Sequential(nn.LayerNorm((3, 8)), nn.RMSNorm(8))),
        "converted own classes": blocks.convert(nn.Sequential(OwnRMSNorm("weight"), GemmaLike(), ChannelsFirst(3))),
    }


class Named(nn.Module):
    """A graph cannot be traced from a `Stack` itself, which takes any keywords."""

    def __init__(self, stack):
        super().__init__()
        self.stack = stack

    def forward(self, x):
        return self.stack(x)


def format3():
    def stack(ordering, **options):
        layers = [dict(mix=nn.Linear(8, 8), mlp=nn.Linear(8, 8)), dict(mlp=nn.Linear(8, 8))]
        return Named(blocks.Stack(8, layers, ordering, **options))

    def decoder(ordering, norm="layer", **options):
        return blocks.TransformerStack(8, 2, 2, ordering, norm, ff_dim=4, causal=True, cross_attention=True, **options)

    llama = dict(positions="rotary", activation="swiglu", kv_heads=1, bias=False)
    return {
        "stack": stack("deepnorm", scaled_weights={"mix": ["weight"], "mlp": ["weight"]}),
        "stack with a design": stack("mhc", memory_efficient=True),
        "stack with a gate": stack("rezero"),
        "decoder": decoder("deepnorm"),
        "decoder like Llama": decoder("pre", "rms", **llama),
        "decoder with norms that draw": decoder("sandwich", Drawing, qk_norm=True, positions="rotary"),
        "block": blocks.TransformerBlock(8, 2, "deepnorm", ff_dim=4, cross_attention=True, depth=6),
        "wrapper of three sublayers": blocks.SublayerWrapper(8, "deepnorm", layer=0, depth=6, sublayer=0, sublayers=3),
        "converted": blocks.convert(nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8), OwnRMSNorm("input"), GemmaLike())),
    }


class Drawing(nn.LayerNorm):
    """A user's norm that draws random numbers, so that seeded weights show when it is built."""

    def reset_parameters(self):
        nn.init.normal_(self.weight, 1, 0.1)
        nn.init.zeros_(self.bias)


def format4():
    def stack(ordering, norm="layer", **options):
        return blocks.TransformerStack(8, 2, 1, ordering, norm, ff_dim=4, **options)

    return {
        "ihc": stack("ihc", "rms", causal=True, positions="rotary", activation="swiglu", eps=1e-3),
        "hc": stack(blocks.HyperConnections(streams=2), Drawing),
        "mhc": stack(blocks.ManifoldHyperConnections(streams=2), memory_efficient=True),
        "attnres": stack(blocks.AttentionResiduals(group=2), "rms1p"),
        "gated": stack(blocks.GatedStreams(streams=2)),
        "own design": stack(Averaging, "dyt"),
        "stack": Named(scaled_stack()),
        "wrapper of three sublayers": blocks.SublayerWrapper(8, "deepnorm", depth=6, sublayers=3),
        "converted": blocks.convert(
            nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8), OwnRMSNorm("promoted"), GemmaLike(), ChannelsFirst(3))
        ),
    }


def scaled_stack():
    return blocks.Stack(8, [dict(mlp=nn.Linear(8, 8))], "deepnorm", scaled_weights={"mlp": ["weight"]})


def for_the_meta_device():
    return {
        "transformer": blocks.TransformerStack(8, 2, 1, "mhc", Drawing, ff_dim=4, qk_norm=True),
        "wrapper": blocks.SublayerWrapper(8, blocks.Ordering(norm_in=True, gate=0.5), nn.RMSNorm),
        "final norm": blocks.final_norm(8, "pre", nn.RMSNorm),
    }


def options():
    """What a user may keep beside a model, to build it again."""
    return [
        blocks.HyperConnections(streams=2),
        blocks.ManifoldHyperConnections(streams=3),
        blocks.AttentionResiduals(group=2),
        blocks.GatedStreams(streams=2),
        blocks.DyT(alpha=0.8),
        blocks.Ordering(norm_in=True, layer_scale=0.1),
    ]


def from_transformers():
    from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norms = {"Llama": LlamaRMSNorm(8), "Gemma": GemmaRMSNorm(8)}
    norms["ConvNeXt"] = ConvNextLayerNorm(3, data_format="channels_first")
    return {name: blocks.convert(norm) for name, norm in norms.items()}


def output(module, x, like=None):
    """`like` is the module that a graph was traced from."""
    module.eval()
    like = module if like is None else like
    if isinstance(like, blocks.SublayerWrapper):
        return module(x, torch.sin)
    if isinstance(like, blocks.PostNormResidual):
        return module(x, x.sin())
    if isinstance(like, (blocks.TransformerBlock, blocks.TransformerStack)):
        memory = {"memory": x.cos()} if any("cross_attention" in key for key in like.state_dict()) else {}
        return module(x, padding_mask=torch.tensor([[False, False, False], [False, False, True]]), **memory)
    return module(x)

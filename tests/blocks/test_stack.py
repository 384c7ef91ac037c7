"""`Stack` with a user's own sublayers, and the layout that it shares with the presets."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from blocks.experiments.diagnostics import BlockMonitor, loss_rises
from helpers import DESIGNS, EVERY_ORDERING, disturb, sampled, seeded, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks
from blocks import Ordering, Stack, SublayerWrapper, TransformerStack

DIM, COUNTS = 8, [2, 3, 2]
SCALED = {"mix": ["linear.weight"], "cross": [("attention.in_proj_weight", slice(2 * DIM, None))], "mlp": "*weight"}


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(DIM, DIM)

    def forward(self, x, shift=0):
        return self.linear(x.roll(shift, -2))


class Cross(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(DIM, 2, batch_first=True)

    def forward(self, x, context):
        return self.attention(x, context, context)


def layers():
    listed = [dict(mix=Mix(), cross=Cross(), mlp=nn.Sequential(nn.Linear(DIM, DIM), nn.Tanh())) for _ in COUNTS]
    del listed[0]["cross"], listed[2]["cross"]
    return listed


def build(ordering, **options):
    """A stack of 2, 3 and 2 sublayers, an input, and the keywords for it."""
    stack = disturb(Stack(DIM, layers(), ordering, scaled_weights=SCALED, **options), 0.1)
    keywords = {"mix": {"shift": 1}, "cross": {"context": torch.randn(2, 3, DIM)}}
    return stack, torch.randn(2, 4, DIM, requires_grad=True), keywords


def test_pre_ln_written_out():
    stack, x, keywords = build("pre", norm="rms")

    def norm(module, h):
        return F.rms_norm(h, (DIM,), module.weight, 1e-5)

    h, context = x, keywords["cross"]["context"]
    for block in stack.blocks:
        h = h + block.mix.linear(norm(block.mix_residual.norm_in, h).roll(1, -2))
        if block is stack.blocks[1]:
            h = h + block.cross.attention(norm(block.cross_residual.norm_in, h), context, context)[0]
        h = h + block.mlp(norm(block.mlp_residual.norm_in, h))
    tensors = [x, *stack.parameters()]
    assert_close(with_gradients(stack(x, **keywords), tensors), with_gradients(norm(stack.final_norm, h), tensors))


@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_the_presets_sublayers_in_a_stack_are_the_preset(ordering):
    preset, (x, memory) = (
        disturb(TransformerStack(DIM, 2, 4, ordering, cross_attention=True)),
        torch.randn(2, 2, 4, DIM),
    )
    own = [{name: copy.deepcopy(getattr(block, name)) for name in block.names} for block in preset.blocks]
    stack = Stack(DIM, own, ordering, init_scale=1)
    stack.load_state_dict(preset.state_dict())
    assert list(stack.state_dict()) == list(preset.state_dict())
    assert torch.equal(stack(x, cross_attention={"memory": memory}), preset(x, memory=memory))


def test_uneven_blocks_are_counted_once_in_a_stack_and_by_hand():
    def noting(at):
        places.append((at.layer, at.sublayer, at.sublayers, at.index, at.steps, at.depth))
        return Ordering()

    expected = [(layer, sublayer, count) for layer, count in enumerate(COUNTS) for sublayer in range(count)]
    expected, places = [(*place, index, 7, 3) for index, place in enumerate(expected)], []
    Stack(DIM, layers(), noting)
    assert places == [*expected, expected[-1]]
    places = []
    for layer, sublayer, *_ in expected:
        SublayerWrapper(DIM, noting, layer=layer, sublayer=sublayer, sublayers=COUNTS)
    blocks.final_norm(DIM, noting, sublayers=COUNTS)
    assert places == [*expected, expected[-1]]


def test_a_parallel_block_counts_as_one_step():
    indices = []
    stack = Stack(DIM, layers(), lambda at: indices.append(at.index) or Ordering(parallel=at.layer == 1))
    assert indices[:-1] == [0, 1, 2, 3, 4]
    assert [block.mlp_residual is None for block in stack.blocks] == [False, True, False]


@pytest.mark.parametrize("ordering", ["hc", "mhc", "attnres", blocks.AttentionResiduals(group=3)], ids=str)
def test_on_uneven_blocks_a_design_starts_as_pre(ordering):
    x, keywords = torch.randn(2, 4, DIM), {"cross": {"context": torch.randn(2, 3, DIM)}}
    pre, stack = (Stack(DIM, seeded(layers), own, eps=1e-9) for own in ("pre", ordering))
    assert_close(stack(x, **keywords), pre(x, **keywords), rtol=1e-4, atol=1e-4)


def switching(first, second):
    return lambda at: blocks.residual.resolve(first if at.layer == 0 else second, at)


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("other", ["pre", "parallel", blocks.Design, blocks.HyperConnections(streams=3)], ids=str)
def test_steps_that_carry_different_states_are_refused_when_they_are_built(design, other):
    for ordering in switching(other, design), switching(design, other):
        with pytest.raises(ValueError, match="same kind of state, but sublayer 0 of block 0 .* of block 1"):
            TransformerStack(DIM, 2, 2, ordering)
    with pytest.raises(ValueError, match="same kind of state"):
        blocks.final_norm(DIM, switching(other, design), depth=2)


@pytest.mark.parametrize("first, second", [("hc", "gated"), ("post", blocks.Design), ("parallel", "sandwich")], ids=str)
def test_steps_that_carry_the_same_state_mix(first, second):
    assert TransformerStack(DIM, 2, 2, switching(first, second))(torch.randn(3, 4, DIM)).shape == (3, 4, DIM)


def test_sublayers_that_ask_for_the_same_gate_share_it():
    starts = [0.5, 2.0, 0.5, 3.0, 2.0, None]
    sublayers = {name: nn.Identity() for name in "abcdef"}
    stack = Stack(DIM, [sublayers], lambda at: Ordering(gate=starts[at.sublayer]))
    assert list(stack.state_dict()) == ["blocks.0.gate", "blocks.0.gate_2", "blocks.0.d_residual.gate"]
    for module in disturb(stack).modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert stack(torch.ones(DIM)).tolist() == [1.5 * 3 * 1.5 * 4 * 3 * 2] * DIM


@pytest.mark.parametrize("rates", [[0, 0.25, 1], torch.tensor([0, 0.25, 1])], ids=["list", "tensor"])
def test_drop_path_for_each_block(rates):
    stack, x = TransformerStack(DIM, 2, 3, "pre", drop_path=rates), torch.randn(4000, 1, DIM)
    unchanged = [(block(x) == x).all(-1).float().mean().item() for block in stack.blocks]
    assert unchanged == pytest.approx([0, 0.25**2, 1], abs=0.015)


def scaled_by(stack, plain):
    """For each changed parameter, the ratio in each of its rows."""
    pairs = {key: (stack.get_parameter(key), value) for key, value in plain.named_parameters()}
    return {key: (new / old)[:, 0].tolist() for key, (new, old) in pairs.items() if not torch.equal(new, old)}


def assert_deepnorm(stack, plain):
    scale = 28**-0.25
    expected = {f"blocks.{layer}.{key}.weight": [scale] * DIM for layer in range(3) for key in ("mix.linear", "mlp.0")}
    expected["blocks.1.cross.attention.in_proj_weight"] = [1] * 2 * DIM + [scale] * DIM
    assert scaled_by(stack, plain) == {key: pytest.approx(rows) for key, rows in expected.items()}
    assert stack.blocks[0].mix_residual.ordering.residual_scale == 7**0.25


def test_deepnorm_scales_the_named_weights_and_counts_every_step():
    assert_deepnorm(*(Stack(DIM, seeded(layers), own, scaled_weights=SCALED) for own in ("deepnorm", "post")))


def test_a_shared_weight_that_is_named_twice_is_scaled_once():
    shared = nn.Linear(DIM, DIM)
    before = shared.weight.clone()
    Stack(DIM, [dict(a=shared, b=shared)] * 2, "deepnorm", scaled_weights={"a": ["weight", "w*"], "b": ["weight"]})
    assert_close(shared.weight, before / 2)


def test_a_pattern_leaves_out_the_gain_of_a_norm():
    mlp = nn.Sequential(nn.Linear(DIM, DIM), nn.LayerNorm(DIM))
    Stack(DIM, [dict(mlp=mlp)], "deepnorm", scaled_weights={"mlp": ["*.weight"]})
    assert mlp[1].weight.tolist() == [1] * DIM


def test_deepnorm_is_never_half_applied_in_silence():
    own = layers()
    before = copy.deepcopy(own[0]["mix"].state_dict())
    for scaled_weights in None, {"mix": ["linear.weight"], "mlp": []}:
        with pytest.raises(ValueError, match="none is named for the sublayer '(mix|cross)', which has .*init_scale=1"):
            Stack(DIM, own, "deepnorm", scaled_weights=scaled_weights)
    assert Stack(DIM, own, "deepnorm", init_scale=1).blocks[0].mix_residual.ordering.residual_scale == 7**0.25
    assert_close(own[0]["mix"].state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("loads", [False, True])
def test_deepnorm_on_the_meta_device_waits_for_its_weights(loads):
    plain, (_, x, keywords) = Stack(DIM, layers()), build("post")
    with torch.device("meta"):
        late = Stack(DIM, layers(), "deepnorm", scaled_weights=SCALED)
    for key, parameter in late.to_empty(device="cpu").named_parameters():
        parameter.detach().copy_(plain.get_parameter(key))
    late.load_state_dict({}, strict=False)
    with pytest.raises(RuntimeError, match=r"call stack.scale_init_\(\)"):
        late(x, **keywords)
    if loads:
        late.load_state_dict(plain.state_dict(), strict=False)
    else:
        late.scale_init_()
        assert_deepnorm(late, plain)
    assert late(x, **keywords).isfinite().all()


def test_the_preset_takes_a_decoders_constants():
    options = {"cross_attention": True, "kv_heads": 1, "activation": "swiglu"}
    deep, plain = (seeded(TransformerStack, DIM, 2, 2, own, **options) for own in ("deepnorm", "post"))
    with pytest.raises(TypeError, match="reset_parameters"):  # It would scale them a second time.
        deep.scale_init_()
    assert scaled_by(deep, plain)["blocks.1.cross_attention.key_value.weight"] == pytest.approx(
        [1] * 4 + [24**-0.25] * 4
    )
    block = blocks.TransformerBlock(DIM, 2, "deepnorm", cross_attention=True, depth=2)
    assert block.attention_residual.ordering == deep.blocks[0].attention_residual.ordering
    assert block.attention_residual.ordering.residual_scale == 6**0.25


@pytest.mark.parametrize("ordering", ["post", "rezero", "parallel", *DESIGNS])
def test_checkpointing_by_block_and_copies(ordering):
    stack, x, keywords = build(ordering)
    state, tensors = x, [x, *stack.parameters()]
    for block in stack.blocks:
        state = checkpoint(block, state, **keywords, use_reentrant=False)
    assert_close(with_gradients(stack.final_norm(state), tensors), with_gradients(stack(x, **keywords), tensors))
    assert torch.equal(pickle.loads(pickle.dumps(stack))(x, **keywords), stack(x, **keywords))


@pytest.mark.slow
@pytest.mark.parametrize("ordering", sampled(["post", "rezero", "parallel", *DESIGNS], "rezero"))
def test_compiling(ordering, short_sinkhorn):
    stack, x, keywords = build(ordering, stream_dtype=torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    found, expected = (with_gradients(model(x, **keywords), [x, *stack.parameters()]) for model in (compiled, stack))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_twelve_blocks_share_their_compiled_code():
    stack, x = Stack(DIM, [dict(mix=Mix(), mlp=Mix()) for _ in range(12)], "rezero"), torch.randn(2, 4, DIM)
    expected = disturb(stack)(x, mix={"shift": 1})
    torch.compiler.reset()
    for block in stack.blocks:
        block.compile(fullgraph=True, backend="eager")  # With `fullgraph`, passing the limit of 8 graphs raises.
    assert_close(stack(x, mix={"shift": 1}), expected)


@pytest.mark.parametrize("ordering", ["mhc", "attnres"])
def test_the_diagnostics_of_a_design_start_as_pres(ordering):
    def measured(ordering):
        stack = Stack(DIM, seeded(layers), ordering, eps=1e-9)
        with BlockMonitor(stack) as monitor:
            stack(x, **keywords)
        rises = loss_rises(stack, stack, lambda: (stack(x, **keywords) * x).mean())
        return pd.DataFrame(monitor.rows).assign(rise=rises)[["variance", "angular_distance", "rise"]]

    _, x, keywords = build("pre")
    assert measured("pre").notna().all(axis=None)
    pd.testing.assert_frame_equal(measured(ordering), measured("pre"), rtol=1e-3, atol=1e-4)


def one(**options):
    return Stack(DIM, [dict(mix=Mix(), mlp=Mix())], **options)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: one()(torch.ones(2, DIM), mixx={}), "No sublayer is called 'mixx'. The names are mix, mlp"),
        (lambda: one()(torch.ones(2, DIM), mix=torch.ones(2)), "mix= takes a dict"),
        (lambda: Stack(DIM, []), "at least one block"),
        (lambda: Stack(DIM, [{}]), r"layers\[0\] must hold at least one sublayer"),
        (lambda: Stack(DIM, dict(mix=Mix())), "a list with a dict for each block"),
        (lambda: Stack(DIM, [Mix()]), r"layers\[0\] must be a dict"),
        (lambda: Stack(DIM, [dict(mix=torch.sin)]), "must be a torch.nn.Module"),
        (lambda: Stack(DIM, [{"self.attn": Mix()}]), "must be an identifier"),
        *(
            (lambda name=name: Stack(DIM, [{"a": Mix(), name: Mix()}]), f"cannot be called '{name}'")
            for name in ("x", "gate", "forward", "a_residual")
        ),
        (lambda: Stack(DIM, [dict(a=Mix(), b=nn.Linear(DIM, 1))], "parallel")(torch.ones(2, DIM)), "is broadcast"),
        (lambda: one(drop_path=[0.1, 0.2]), "one for each of the 1 blocks, got 2"),
        (lambda: one(drop_path=[2]), "drop_path must be a probability"),
        (lambda: one(heads=2), "unexpected keyword argument 'heads'"),
        (lambda: one(depth=2), "unexpected keyword argument 'depth'"),
        (lambda: one(scaled_weights=["linear.weight"]), "must map each sublayer's name"),
        (lambda: one(scaled_weights={"mix": ["liner.weight"]}), "'liner.weight' for 'mix', but no sublayer"),
        (lambda: one(scaled_weights={"mixx": []}), "for 'mixx', but no sublayer"),
        (lambda: one(scaled_weights={"mix": [torch.ones(2)]}), "takes names such as"),
        (lambda: one(init_scale=2, scaled_weights={"mix": [("*", slice(99, None))]}), "names no row"),
        (lambda: SublayerWrapper(DIM, sublayers=COUNTS), "Pass layer="),
        (lambda: SublayerWrapper(DIM, layer=0, depth=2, sublayers=COUNTS), "each of depth=2 blocks, got 3"),
        (lambda: SublayerWrapper(DIM, layer=0, sublayers=[2, 0]), "Each number in sublayers must be at least 1"),
        (lambda: SublayerWrapper(DIM, layer=0, sublayer=2, sublayers=COUNTS), "below sublayers=2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("ordering", ["hc", "mhc", "attnres", "gated"])
@pytest.mark.parametrize("order", [[1, 2], [1, 0, 2], [0, 0, 2]], ids=str)
def test_a_designs_first_block_must_run_once_and_first(ordering, order):
    stack = TransformerStack(DIM, 2, 3, ordering)
    stack.blocks = nn.ModuleList(stack.blocks[number] for number in order)
    with pytest.raises(ValueError, match="first block|previous wrapper's state"):
        stack(torch.randn(3, 4, DIM))  # These sizes could pass for the rows, or the streams.


@pytest.mark.parametrize("ordering, removed", [("pre", 0), ("post", 0), ("pre", 2), ("mhc", 1)])
def test_other_blocks_can_be_removed(ordering, removed):
    stack, state = TransformerStack(DIM, 2, 3, ordering), (x := torch.randn(2, 4, DIM))
    del stack.blocks[removed]
    for block in stack.blocks:
        state = block(state)
    assert torch.equal(stack(x), stack.final_norm(state))

"""`rewire` on the style of pretraining code: norm functions, arithmetic on the stream, the meta device and `norm=`."""

import copy
import logging
import pickle
import re

import pytest
import torch
from conversion.own_models import GPT, Attention
from conversion.pretraining_models import DEPTH, DIM, Chat, Speedrun, Titan, rms, with_every_weight
from conversion.test_rewire import EXACT, IDS, SEQUENTIAL, results, rewired, trained
from helpers import disturb, peak_bytes, run_python, sampled, seeded, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
WITH_STREAMS = ["hc", "mhc", "ihc"]
TAKE_ARITHMETIC = [ordering for ordering in SEQUENTIAL if ordering != "attnres"]


@pytest.mark.parametrize("kind", [Chat, Speedrun, Titan])
@pytest.mark.parametrize("ordering", ["pre", *WITH_STREAMS])
def test_it_starts_as_the_same_function(ordering, kind):
    plain = with_every_weight(kind())
    model = rewired(plain, ordering)
    own = [model.get_parameter(name) for name, _ in plain.named_parameters()]
    assert_close(with_gradients(model(IDS), own), results(plain), rtol=2e-3, atol=2e-3)


def by_hand(model, ordering, norm):
    """The same function as a loop over wrappers, which share their parameters with the rewired model.

    It calls each sublayer's `forward`, since a hook on the module applies a branch's norm.
    """
    steps = [wrapper for block in model.transformer.h for wrapper in block.rewiring.wrappers]
    last = model.transformer.h[-1].rewiring
    x = x0 = rms(model.transformer.wte(IDS))
    outputs = []
    for number, block in enumerate(model.transformer.h):
        first, second = steps[2 * number : 2 * number + 2]
        if isinstance(model, Speedrun) and number == 2:  # The skip is x itself.
            x = first.each_stream(x, lambda x: x + model.back * x)
        if isinstance(model, Speedrun) and number == 3:
            x = first.each_stream(x, lambda x, skip: x + model.back * skip, outputs[0])
        x = first.each_stream(x, lambda x, n=number: model.keep[n] * x + model.again[n] * x0)
        arguments = {"values": model.values[str(number)](IDS), "turn": model.turn[:, :7]}
        gate = block.rewiring.gate
        x = first(x, lambda x, block=block, own=arguments: block.attn.forward(x, **own), gate=gate)
        outputs.append(x := second(x, block.mlp.forward, gate=gate))
    x = x if last.end is None else last.end(x) * last.end_scale
    if isinstance(model, Speedrun):
        x = x - model.back * x0
    else:
        x = x - model.back * (outputs[1] if last.end is None else outputs[1].mean(-2))
    x = model.lm_head(norm(x) if steps[-1].ordering.final_norm else x)
    return x if isinstance(model, Speedrun) else 15 * torch.tanh(x / 15)


@pytest.mark.parametrize("kind", [Chat, Speedrun])
@pytest.mark.parametrize("norm", [None, "dyt"])
@pytest.mark.parametrize("ordering", sampled(TAKE_ARITHMETIC, "post", "sandwich", "mhc", "gated", rest="slow"))
def test_it_computes_what_a_loop_by_hand_does(ordering, norm, kind):
    model = with_every_weight(rewired(kind(), ordering, norm=norm))
    final_norm = getattr(model, "transformer_h_norm_rewiring", None) if norm else rms
    assert_close(results(model), with_gradients(by_hand(model, ordering, final_norm), trained(model)), **CLOSE)


@pytest.mark.parametrize("ordering", ["pre", "ihc"])
def test_each_stream_scales_every_stream_and_adds_tokens_and_summaries_to_each(ordering):
    first, second = (blocks.SublayerWrapper(DIM, ordering, layer=0, depth=1, sublayer=number) for number in (0, 1))
    x0, shape = torch.randn(4, 4, DIM), (4, 4, DIM) if ordering == "pre" else (4, 4, 4, DIM)
    state, skip = torch.randn(2, *shape)
    assert torch.equal(first.each_stream(x0, lambda x: x.roll(1, 0)), x0.roll(1, 0))
    added = x0 - skip if ordering == "pre" else (x0 - skip.mean(2))[:, :, None]
    assert_close(second.each_stream(state, lambda x, skip, x0: 2 * x + x0 - skip, skip, x0), 2 * state + added)


def test_attnres_refuses_arithmetic_and_says_why():
    for kind in Chat, Speedrun:
        with pytest.raises(ValueError, match="Cannot rewire transformer.h.0: .* has no parallel streams"):
            rewired(kind(), "attnres")
    with pytest.raises(ValueError, match="has no parallel streams"):
        blocks.SublayerWrapper(DIM, "attnres", layer=0, depth=1, sublayer=1).each_stream(torch.ones(2, DIM), abs)


SHIFT = torch.randn(7, DIM, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: 1 - x / 3,
        lambda x: -x.mul(SHIFT.sigmoid()).sub(SHIFT, alpha=2),
        lambda x: torch.lerp(SHIFT, x, 0.7),
        lambda x: torch.addcmul(SHIFT, x, SHIFT[0]).double().float(),
    ],
)
def test_any_spelling_of_arithmetic_reaches_each_stream(between):
    model, seen = disturb(rewired(GPT(between=between), "mhc")), []
    first, second = model.transformer.h[:2]
    first.rewiring.step1_residual.design.register_forward_hook(lambda _, __, output: seen.append(output))
    second.rewiring.step0_residual.design.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(IDS)
    assert_close(seen[2], between(seen[1].movedim(-2, 0)).movedim(0, -2))


def test_anything_else_reads_the_summary():
    plain = GPT(between=lambda x: x * x.sigmoid() + 1 / (2 + x.square()))
    assert_close(rewired(plain, "ihc")(IDS), plain(IDS), rtol=2e-3, atol=2e-3)


def test_the_order_of_two_operands_from_one_block_does_not_matter():
    model = disturb(rewired(GPT(between=lambda x: 0.9 * x + 0.1 * x), "mhc"))
    expected = model(IDS)
    for model.between in lambda x: 0.1 * x + 0.9 * x, lambda x: x:
        assert_close(model(IDS), expected, **CLOSE)


class TwoHalves(GPT):
    def __init__(self):
        super().__init__()
        self.later = copy.deepcopy(self.transformer.h[:2])

    def forward(self, ids):
        x, skips = self.transformer.wte(ids), []
        for block in self.transformer.h:
            skips.append(x := block(x))
        for block, skip in zip(self.later, skips[1:], strict=False):
            x = block(skip + x)
        return self.lm_head(self.transformer.ln_f(x))


def test_a_skip_from_another_stack_adds_its_summary():
    model = disturb(rewired(TwoHalves(), "mhc"))
    found = model(IDS)
    for block in model.transformer.h[1:3]:  # The streams of a skip must not matter, beyond their mean.
        block.register_forward_hook(lambda block, _, y: setattr(block, "tokens", torch.cat([y])))
    x = model.transformer.wte(IDS)
    for block in model.transformer.h:
        x = block(x)
    for block, skip in zip(model.later, model.transformer.h[1:], strict=False):
        x = block(x + skip.tokens)
    assert_close(found, model.lm_head(model.transformer.ln_f(x)), **CLOSE)


class Functional(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.attn, self.mlp = wiring, Attention(), nn.Linear(DIM, DIM)
        self.gains, self.shifts = (nn.ParameterList(torch.randn(2, DIM).unbind()) for _ in range(2))

    def norm(self, x, number):
        return F.layer_norm(x.float(), [DIM], self.gains[number].float(), bias=self.shifts[number], eps=1e-3)

    def forward(self, x):
        return self.wiring(self, x)


class WithModules(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.wiring, self.attn, self.mlp = block.wiring, block.attn, block.mlp
        self.norms = nn.ModuleList(nn.LayerNorm(DIM, 1e-3) for _ in range(2))
        for norm, gain, shift in zip(self.norms, block.gains, block.shifts, strict=True):
            norm.weight, norm.bias = gain, shift

    def norm(self, x, number):
        return self.norms[number](x)

    forward = Functional.forward


class Encoder(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wte, self.h = nn.Embedding(20, DIM), nn.ModuleList(Functional(wiring) for _ in range(3))
        self.gain, self.norm = nn.Parameter(torch.randn(DIM)), None
        self.eval()

    def forward(self, ids):
        x = self.wte(ids)
        for block in self.h:
            x = block(x)
        return torch.rms_norm(x, [DIM], self.gain, 1e-3) if self.norm is None else self.norm(x)


def pre(block, x):
    x = x + block.attn(block.norm(x, 0))
    return x + block.mlp(block.norm(x, 1))


def post(block, x):
    x = block.norm(x + block.attn(x), 0)
    return block.norm(x + block.mlp(x), 1)


def sandwich(block, x):
    return x + block.norm(block.mlp(block.norm(x, 0)), 1)


@pytest.mark.parametrize("wiring", [pre, post])
@pytest.mark.parametrize("ordering", ["pre", "post", "sandwich", "branch", "rezero", "attnres"])
def test_a_norm_function_with_weights_is_rewired_as_a_module_is(ordering, wiring):
    plain = Encoder(wiring)
    twin = copy.deepcopy(plain)
    twin.h, twin.norm = nn.ModuleList(map(WithModules, twin.h)), nn.RMSNorm(DIM, 1e-3)
    twin.norm.weight = twin.gain
    model, twin = (disturb_gates(rewired(own, ordering)) for own in (plain, twin))
    assert_close(model(IDS), twin(IDS), **CLOSE)
    assert sum(own.numel() for own in trained(model)) == sum(own.numel() for own in trained(twin))
    assert all(gradient.any() for gradient in results(model)[1:] if gradient.numel() == DIM * DIM)


def disturb_gates(model):
    for name, parameter in model.named_parameters():
        if name.endswith("gate"):
            nn.init.ones_(parameter)
    return model


def test_a_function_on_a_branch_stays_or_is_refused():
    plain = Encoder(sandwich)
    for ordering in "sandwich", "ihc":
        assert_close(rewired(plain, ordering)(IDS), plain(IDS), rtol=2e-3, atol=2e-3)
    for ordering, options in ("pre", {}), ("sandwich", {"norm": "dyt"}):
        with pytest.raises(ValueError, match="normalizes a branch with F.layer_norm"):
            rewired(plain, ordering, **options)


@pytest.mark.parametrize(
    "wiring, reason",
    [
        (lambda block, x: x + block.mlp(F.rms_norm(x, [DIM], 1 + block.gains[0])), "computes the weights"),
        (lambda block, x: x + block.mlp(block.norm(x, 0)) + block.attn(block.norm(x, 1)), "different norm functions"),
        (lambda block, x: pre(block, 2 * x + block.mlp(block.norm(x, 0))), "scales the stream that it adds"),
    ],
)
def test_what_cannot_be_followed_is_refused(wiring, reason):
    with pytest.raises(ValueError, match=f"Cannot rewire h.0: .*{reason}"):
        rewired(Encoder(wiring), "post")


@pytest.mark.parametrize("ordering", ["post", "rezero", "ihc"])
def test_adding_to_an_input_that_nothing_has_read_is_no_step(ordering):
    def in_place(block, x):
        x += SHIFT
        return pre(block, 2 * x)

    scaled = Encoder(lambda block, x: pre(block, 2 * x + 2 * SHIFT))
    expected = disturb_gates(rewired(scaled, ordering))(IDS)
    for wiring in lambda block, x: pre(block, 2 * (x + SHIFT)), in_place:
        for block in scaled.h:
            block.wiring = wiring
        assert_close(disturb_gates(rewired(scaled, ordering))(IDS), expected, **CLOSE)


def test_one_block_that_cannot_be_followed_is_not_left_out():
    model = Encoder(pre)
    model.h[1].wiring = lambda block, x: pre(block, x.tanh())
    with pytest.raises(ValueError, match="Cannot rewire h.1"):
        rewired(model, "post")


@pytest.mark.parametrize("ordering, norm", [("post", None), ("pre", "dyt")])
def test_the_final_function_gives_way_on_a_path_that_only_training_takes(ordering, norm):
    class Chunked(Encoder):
        def forward(self, ids):
            x = self.h[2](self.h[1](self.h[0](self.wte(ids))))
            pieces = (
                torch.where(ids[..., None] >= 0, x, 0).unsqueeze(0).squeeze(0).chunk(2, 1) if self.training else [x]
            )
            return torch.cat([F.rms_norm(piece, [DIM], self.gain) for piece in pieces], 1)

    model = rewired(Chunked(pre), ordering, norm=norm)
    expected, model.training = results(model), True
    assert_close(results(model), expected, **CLOSE)


@pytest.mark.parametrize("ordering, norm", [("post", None), ("pre", "dyt")])
def test_a_final_norm_that_the_embedding_shares_gives_way_only_at_the_end(ordering, norm):
    shared = GPT()
    apart = copy.deepcopy(shared)
    shared.transformer.wte = nn.Sequential(shared.transformer.wte, shared.transformer.ln_f)
    apart.transformer.wte = nn.Sequential(apart.transformer.wte, copy.deepcopy(apart.transformer.ln_f))
    assert_close(*(results(rewired(own, ordering, norm=norm))[:4] for own in (shared, apart)), **EXACT)


def test_weights_of_format_1_bypass_a_shared_final_norm_in_both_places():
    plain = GPT()
    expected = rewired(plain, "post")(IDS)
    plain.transformer.wte = nn.Sequential(plain.transformer.wte, plain.transformer.ln_f)
    model = rewired(plain, "post")
    assert not torch.allclose(model(IDS), expected)
    assert_close(blocks.legacy.load_rewired(plain, "post", plain.state_dict(), example=(IDS,))(IDS), expected, **EXACT)


def test_a_final_function_that_cannot_be_told_is_asked_about():
    class Pooled(Encoder):
        def forward(self, ids):
            return rms(self.h[2](self.h[1](self.h[0](self.wte(ids)))).mean(1))

    with pytest.raises(ValueError, match="F.rms_norm may be that. If it is, make it a module"):
        rewired(Pooled(pre), "post")
    assert_close(rewired(Pooled(pre), "post", final_norm=[])(IDS).square().mean(-1), torch.ones(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_final_function_stays_bypassed_after_a_checkpoint_and_its_block_stays_last(reentrant):
    model = rewired(Encoder(pre), "post")
    expected = torch.autograd.grad(model(IDS).sin().sum(), trained(model))
    last = model.h[2]
    model.h[2] = Checkpointed(last, reentrant)
    model(IDS).sin().sum().backward()
    assert_close([own.grad for own in trained(model)], list(expected), **CLOSE)
    assert type(model(IDS)) is torch.Tensor
    del model.h[2]
    with pytest.raises(RuntimeError, match="must stay the last"):
        model(IDS)


class Checkpointed(nn.Module):
    def __init__(self, block, reentrant):
        super().__init__()
        self.block, self.reentrant = block, reentrant

    @property
    def rewiring(self):
        return self.block.rewiring

    def forward(self, *args):
        return checkpoint(self.block, *args, use_reentrant=self.reentrant)


@pytest.mark.parametrize("kind", [Chat, Speedrun])
def test_arithmetic_before_a_checkpoint_keeps_its_gradients_or_raises(kind):
    model = with_every_weight(rewired(kind(), "mhc"))
    expected = results(model)
    model.transformer.h = nn.ModuleList(Checkpointed(block, False) for block in model.transformer.h)
    assert_close(results(model), expected, **CLOSE)
    for block in model.transformer.h:
        block.reentrant = True
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(IDS).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize(
    "ordering, norm, kind",
    sampled([("ihc", None, Speedrun), ("post", None, Chat), ("hc", "dyt", Chat)], ("post", None, Chat)),
)
def test_it_compiles_whole_or_by_block_and_exports(ordering, norm, kind):
    model = with_every_weight(rewired(kind(), ordering, norm=norm))
    expected = results(model)
    assert_close(torch.export.export(model, (IDS,)).module()(IDS), expected[0], **CLOSE)
    torch.compiler.reset()
    assert_close(results(model, torch.compile(model, backend="aot_eager", fullgraph=True)), expected, **CLOSE)
    for block in model.transformer.h:
        block.compile(backend="aot_eager")
    assert_close(results(model), expected, **CLOSE)


def train(model, steps=12):
    optimizer, losses = torch.optim.AdamW(trained(model), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(IDS[:, :-1]).flatten(0, 1), IDS[:, 1:].flatten()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


RELOAD = """
import sys, torch, blocks
from conversion import pretraining_models
ids, weights, expected = torch.load(sys.argv[1])
model = blocks.rewire(getattr(pretraining_models, sys.argv[2])(), sys.argv[3], example=(ids,))
model.load_state_dict(weights)
assert torch.equal(model(ids), expected)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ordering, backend",
    sampled([("ihc", "eager"), ("mhc", "aot_eager"), ("ihc", "inductor")], ("ihc", "eager")),
)
def test_it_trains_compiled_and_is_reloaded_exactly_in_a_new_process(ordering, backend, tmp_path):
    model = rewired(Chat(), ordering)
    torch.compiler.reset()
    train(torch.compile(model, backend=backend, fullgraph=True))
    assert all(own.any() for name, own in blocks.residual_parameters(model) if name.endswith("weight"))
    torch.save((IDS, model.state_dict(), model(IDS)), tmp_path / "model.pt")
    run_python(RELOAD, tmp_path / "model.pt", "Chat", ordering)


@pytest.mark.parametrize("ordering, norm", [("post", None), ("mhc", "dyt")])
def test_copies_and_pickles_stand_alone(ordering, norm):
    model = with_every_weight(rewired(Chat(), ordering, norm=norm))
    expected, copies = model(IDS), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    with_every_weight(model)
    assert_close([own(IDS) for own in copies], [expected] * 2, **EXACT)


def changed_by(caplog):
    return float(re.search(r"changed by (\S+) times", caplog.messages[-1])[1])


def test_weights_that_are_zero_hide_neither_a_change_nor_a_wrong_wiring(caplog):
    caplog.set_level(logging.INFO, "blocks")
    plain = Chat()
    model = rewired(plain, "sandwich")
    assert f"with random values in its {2 * DEPTH} weights that are zero" in caplog.text
    assert changed_by(caplog) > 0.1
    assert_close(dict(model.named_parameters()), dict(plain.named_parameters()), **EXACT)
    rewired(plain, "mhc")
    assert changed_by(caplog) < 1e-3

    plain = Encoder(lambda block, x: x + block.mlp(block.norm(x, 0)) * (2 if hasattr(block, "rewiring") else 1))
    for block in plain.h:
        block.mlp = nn.Linear(DIM, DIM, bias=False)
        nn.init.zeros_(block.mlp.weight)
    with pytest.raises(ValueError, match="differs from the old one"):
        rewired(plain, "post")


def test_autocast_keeps_no_stand_in():
    plain = Chat()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rewired(plain, "pre")(IDS), plain(IDS))


def on_meta(build, *arguments):
    with torch.device("meta"):
        return build(*arguments)


@pytest.mark.parametrize("kind", [Chat, Speedrun, Titan, GPT])
@pytest.mark.parametrize("ordering, norm", [("mhc", None), ("sandwich", None), ("post", None), ("hc", "rms1p")])
def test_a_model_on_the_meta_device_stays_there_and_becomes_what_a_real_one_does(ordering, norm, kind):
    plain = with_every_weight(kind())
    model = rewired(on_meta(kind), ordering, norm=norm)
    assert all(own.is_meta for own in (*model.parameters(), *model.buffers()))
    model.to_empty(device="cpu")
    for name, values in *plain.named_parameters(), *plain.named_buffers():
        (dict(model.named_parameters()) | dict(model.named_buffers()))[name].detach().copy_(values)
    assert_close(results(model), results(rewired(plain, ordering, norm=norm)), **EXACT)


def test_on_the_meta_device_the_check_runs_and_leaves_no_cache_behind(caplog):
    def caching(block, x):
        block.cache = getattr(block, "cache", block.gains[0] * 2)
        return pre(block, x)

    caplog.set_level(logging.INFO, "blocks")
    with torch.device("meta"):
        model = blocks.rewire(Encoder(caching), "ihc", example=(torch.zeros(2, 7, dtype=torch.long),))
    assert not hasattr(model.h[0], "cache")
    assert "with random weights" in caplog.text
    assert 0 < changed_by(caplog) < 1e-3
    wrong = on_meta(
        Encoder, lambda block, x: x + block.mlp(block.norm(x, 0)) * (2 if hasattr(block, "rewiring") else 1)
    )
    with pytest.raises(ValueError, match="differs from the old one"):
        rewired(wrong, "post")
    with pytest.raises(ValueError, match=r"have your initialiser multiply .* by 0.451801"):
        rewired(on_meta(Encoder, pre), "deepnorm", scaled_weights=["mlp.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("ordering", ["mhc", "gated"])
def test_on_the_meta_device_it_holds_less_than_one_block(ordering):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=1024, intermediate_size=3072, num_hidden_layers=12, num_attention_heads=8)
    model = on_meta(transformers.LlamaForCausalLM, transformers.LlamaConfig(**sizes, vocab_size=64000))
    one_block = sum(own.nbytes for own in model.model.layers[0].parameters())
    assert 0 < peak_bytes(lambda: blocks.rewire(model, ordering)) < one_block
    assert all(own.is_meta for own in model.parameters())


class Derf(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return self.gain * x.erf()


@pytest.mark.parametrize("norm", ["rms", blocks.DyT(alpha=0.3), Derf], ids=str)
@pytest.mark.parametrize("ordering", ["pre", "post", "sandwich", "hc"])
def test_new_norms_replace_the_models_own(ordering, norm):
    plain = GPT()
    model = rewired(plain, ordering, norm=norm)
    x = plain.transformer.wte(IDS)
    layers = [dict(attn=block.attn, mlp=block.mlp) for block in plain.transformer.h]
    stack = blocks.Stack(DIM, layers, ordering, norm).eval()
    if ordering == "hc":  # A rewired design ends at the size of the old stream.
        stack.final_norm.design.register_forward_hook(lambda _, __, tokens: tokens / 4)
    assert_close(model(IDS), plain.lm_head(stack(x)), **CLOSE)
    assert len(results(model)) - 1 == len([*stack.parameters(), *plain.lm_head.parameters()]) + 1


def test_weights_do_not_load_under_another_norm():
    saved = dict(rewired(GPT(), "pre", norm="rms").state_dict())
    rewired(GPT(), "pre", norm="rms").load_state_dict(saved)
    with pytest.raises(RuntimeError, match="saved from pre.*rms.*but is pre.*rms1p"):
        rewired(GPT(), "pre", norm="rms1p").load_state_dict(saved)


def test_a_model_without_norms_takes_new_ones():
    model = rewired(GPT(lambda block, x: x + block.mlp(x)), "post", norm="rms")
    block, x = model.transformer.h[0], torch.randn(2, DIM)
    assert_close(block(x), F.rms_norm(x + block.mlp(x), [DIM], eps=1e-5))


@pytest.mark.parametrize("norm", [None, "dyt"])
@pytest.mark.parametrize("kind", [Chat, GPT])
@pytest.mark.parametrize("ordering", ["pre", "rezero", "sandwich", "mhc"])
def test_the_residual_parameters_are_those_that_rewire_adds(ordering, kind, norm):
    model = rewired(plain := kind(), ordering, norm=norm)
    old = dict(plain.named_parameters())
    assert list(blocks.residual_parameters(model)) == [own for own in model.named_parameters() if own[0] not in old]


@pytest.mark.parametrize("ordering", ["pre", "rezero", "ihc"])
def test_the_residual_parameters_of_a_stack_and_of_a_loop_leave_out_the_sublayers(ordering):
    layers = [dict(mlp=nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, DIM))) for _ in range(2)]
    wrapper = blocks.SublayerWrapper(DIM, ordering, layer=0, depth=1, sublayer=0, sublayers=1)
    loop = nn.ModuleDict(dict(step=wrapper, mlp=layers[0]["mlp"], end=blocks.final_norm(DIM, ordering, depth=1)))
    for model in seeded(blocks.Stack, DIM, layers, ordering), loop:
        expected = [name for name, _ in model.named_parameters() if "mlp." not in name]
        assert [name for name, _ in blocks.residual_parameters(model)] == expected

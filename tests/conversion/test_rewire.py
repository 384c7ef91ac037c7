"""`rewire` on models in plain PyTorch. test_rewire_transformers.py has those of transformers."""

import concurrent.futures
import copy
import functools
import pickle
import threading
from dataclasses import replace

import pandas as pd
import pytest
import torch
from blocks.experiments.diagnostics import BlockMonitor, loss_rises
from conversion.own_models import DIM, GPT, LayerNorm, pre
from helpers import DESIGNS, EVERY_ORDERING, disturb, randomize, runs_on_the_kernel, seeded, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks

IDS = torch.arange(14).view(2, 7)
SEQUENTIAL = [ordering for ordering in EVERY_ORDERING if ordering != "parallel"]
EXACT = {"rtol": 0, "atol": 0}


def rewired(model, ordering, **options):
    return blocks.rewire(copy.deepcopy(model), ordering, example=(IDS,), **{"scaled_weights": []} | options)


def weights_of(model):
    return {key: value for key, value in model.state_dict().items() if not key.endswith("wiring")}


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def results(model, run=None):
    return with_gradients((model if run is None else run)(IDS), trained(model))


def post(block, x):
    x = block.ln_1(x + block.attn(x))
    return block.ln_2(x + block.mlp(x))


def branch(block, x):
    x = x + block.ln_1(block.attn(x))
    return x + block.ln_2(block.mlp(x))


def in_place_and_flat(block, x):
    x = x.clone()
    x += block.attn(block.ln_1(x.float()))
    flat = x.reshape(-1, DIM)
    out = block.mlp(block.ln_2(flat))
    out += flat
    return out.view(x.shape)


@pytest.mark.parametrize("wiring, own", [(pre, "pre"), (in_place_and_flat, "pre"), (post, "post"), (branch, "branch")])
def test_its_own_ordering_changes_no_key_and_no_bit_in_training_either(wiring, own):
    model = GPT(wiring).train()
    same = rewired(model, own)
    assert list(weights_of(same)) == list(model.state_dict())
    assert all(module.training for module in same.modules())
    if wiring is in_place_and_flat:  # Autograd refuses its `+=`.
        model = copy.deepcopy(model)
        for block in model.transformer.h:
            block.wiring = pre
    assert_close(seeded(results, same), seeded(results, model), **EXACT)


@pytest.mark.parametrize("wiring", [pre, post, branch])
@pytest.mark.parametrize("ordering", SEQUENTIAL)
def test_any_source_becomes_the_stack_of_its_sublayers(wiring, ordering):
    """`Stack` is the oracle. It is given the rewired model's weights, with each norm where the manual says it goes."""
    model, plain = disturb(rewired(GPT(wiring), ordering), 0.1), GPT(wiring)
    plain.load_state_dict(model.state_dict(), strict=False)
    layers = [dict(step0=block.attn, step1=block.mlp) for block in plain.transformer.h]
    stack, state = blocks.Stack(DIM, layers, ordering, lambda dim, eps: LayerNorm(), init_scale=1), {}
    own_place = {pre: "norm_in", post: "norm_out", branch: "norm_branch"}[wiring]
    for number, block in enumerate(model.transformer.h):
        state |= {f"blocks.{number}.{key}": value for key, value in weights_of(block.rewiring).items()}
        for step, name in ("step0", "ln_1"), ("step1", "ln_2"):
            wrapper = stack.blocks[number].wrapper_of(step)
            if wiring is branch and ordering in DESIGNS:  # No norm hides the scale at which the design starts to read.
                sigmoids = torch.tensor([3.0, -3, -3, -3]).sigmoid().sum().item() + 4e-6
                scale = {"mhc": 1 / sigmoids, "ihc": 1 / sigmoids, "attnres": 2 * number + int(step[-1]) + 1}
                wrapper.ordering = replace(wrapper.ordering, input_scale=scale.get(ordering, 1))
                wrapper.norm_in, wrapper.norm_branch = None, nn.Identity()
            places = [place for place in (own_place, "norm_in", "norm_branch", "norm_out") if getattr(wrapper, place)]
            if places:
                setattr(wrapper, places[0], getattr(plain.transformer.h[number], name))
            assert getattr(block, name).scale.requires_grad == bool(places)
    state = {key.replace("blocks.3.end", "final_norm"): value for key, value in state.items()}
    assert not stack.load_state_dict(state, strict=False).unexpected_keys
    end = stack.final_norm.design if ordering in DESIGNS else nn.Identity()
    keeps_final_norm = wiring is post or stack.blocks[-1].step1_residual.ordering.final_norm
    stack.final_norm, final_norm = end, model.transformer.ln_f if keeps_final_norm else nn.Identity()
    stream = stack(model.transformer.wte(IDS)) / {"hc": 4, "mhc": 2, "attnres": 1 / 9}.get(ordering, 1)
    assert_close(model(IDS), model.lm_head(final_norm(stream)))
    assert all(gradient.isfinite().all() for gradient in results(model))  # So DDP waits for no unused parameter.


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:.*nested.tensor")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("source, target", [("post", "pre"), ("pre", "post")])
def test_pytorchs_transformer_becomes_its_other_self(source, target, batch_first):
    def build(ordering):
        model = nn.Transformer(DIM, 2, 2, 2, 32, 0.0, batch_first=batch_first, norm_first=ordering == "pre")
        if ordering == "post":
            model.encoder.norm = model.decoder.norm = None
        return model.eval()

    model, other = randomize(build(source)), build(target)
    other.load_state_dict(model.state_dict(), strict=False)
    x, y = torch.randn(3, 3, DIM), torch.randn(3, 3, DIM)
    padding = torch.arange(3) >= torch.tensor([[3], [2], [1]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    blocks.rewire(model, target, example=(x, y))
    for mode in torch.enable_grad, torch.no_grad:  # The second takes PyTorch's fast path, which calls no submodule.
        with mode():
            assert_close(model(x, y, **masks), other(x, y, **masks), rtol=1e-4, atol=1e-5)


def in_parallel(block, x):
    return x + block.attn(block.ln_1(x)) + block.mlp(block.ln_2(x))


@pytest.mark.parametrize(
    "ordering, step",
    [
        ("parallel", lambda block, x, k: in_parallel(block, x)),
        ("scaled_pre", lambda block, x, k: x + block.attn(block.ln_1(x) / k**0.5) + block.mlp(block.ln_2(x) / k**0.5)),
        ("mix", lambda block, x, k: block.ln_1(x + block.attn(x) + block.mlp(x)) if k == 1 else in_parallel(block, x)),
    ],
)
def test_a_parallel_block_is_one_step_and_stays_parallel(ordering, step):
    plain = GPT(in_parallel)
    x = plain.transformer.wte(IDS)
    for k, block in enumerate(plain.transformer.h, 1):
        x = step(block, x, k)
    assert_close(rewired(plain, ordering)(IDS), plain.lm_head(plain.transformer.ln_f(x)))


@pytest.mark.parametrize(
    "ordering, step",
    [
        ("pre", lambda block, x: x + block.attn(block.ln_1(x))),
        ("branch", lambda block, x: x + block.ln_2(block.attn(x))),
        ("sandwich", lambda block, x: x + block.ln_2(block.attn(block.ln_1(x)))),
        ("hc", lambda block, x: x + block.ln_2(block.attn(block.ln_1(x)))),  # So it starts as the same function.
    ],
)
def test_a_norm_whose_output_is_added_is_the_branchs_norm(ordering, step):
    plain = GPT(lambda block, x: x + block.ln_2(block.attn(block.ln_1(x))), depth=1)
    x = step(plain.transformer.h[0], plain.transformer.wte(IDS))
    assert_close(rewired(plain, ordering)(IDS), plain.lm_head(plain.transformer.ln_f(x)))


@pytest.mark.parametrize("ordering", ["sandwich", "branch"])
def test_a_new_norm_of_the_branch_goes_ahead_of_the_models_scale_and_dropout(ordering):
    def step(block, x, sublayer):
        return x + F.dropout(block.ln_2.shift * sublayer(x), 0.5, block.training)

    plain = GPT(lambda block, x: step(block, x, lambda x: block.mlp(block.ln_1(x))), depth=1).train()
    block = plain.transformer.h[0]
    sublayers = {
        "sandwich": lambda x: LayerNorm()(block.mlp(block.ln_1(x))),
        "branch": lambda x: block.ln_1(block.mlp(x)),
    }
    x = seeded(step, block, plain.transformer.wte(IDS), sublayers[ordering])
    assert_close(seeded(rewired(plain, ordering), IDS), plain.lm_head(plain.transformer.ln_f(x)))


@pytest.mark.parametrize("ordering", ["hc", "mhc", blocks.HyperConnections(streams=3), "attnres"], ids=str)
def test_a_design_starts_as_the_same_function_where_no_norm_follows(ordering):
    plain = GPT()
    plain.transformer.ln_f = nn.Identity()
    assert_close(rewired(plain, ordering)(IDS), plain(IDS), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("ordering", ["pre", "hc"])
def test_casts_and_clamps_reach_the_stream(ordering):
    def clamped(block, x):
        x = (x + block.attn(block.ln_1(x))).clamp(-1, 1)
        return (x + block.mlp(block.ln_2(x))).bfloat16().float().clamp(min=-0.5)

    plain = GPT(clamped)
    assert_close(rewired(plain, ordering)(IDS), plain(IDS), **EXACT if ordering == "pre" else {})


@pytest.mark.parametrize("ordering", ["pre", "mhc"])
def test_a_checkpoint_inside_a_block_trains_or_is_refused(ordering):
    def inside(reentrant):
        return lambda block, x: checkpoint(pre, block, x, use_reentrant=reentrant) if block.training else pre(block, x)

    model = disturb(rewired(GPT(), ordering), 0.1).train()
    expected = seeded(results, model)
    for block in model.transformer.h:
        block.wiring = inside(False)
    assert_close(seeded(results, model), expected)
    model.transformer.h[1].wiring = inside(True)
    with pytest.raises(RuntimeError, match="transformer.h.1 uses its stream inside a reentrant checkpoint"):
        model(IDS)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_stays_float32_in_a_half_model(design):
    for model in rewired(GPT().bfloat16(), design), rewired(GPT(), design).bfloat16():
        dtypes = {(".design." in name, own.dtype) for name, own in model.named_parameters()}
        assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
        assert model(IDS).dtype == torch.bfloat16
        assert all(gradient.isfinite().all() for gradient in results(model))
    assert {own.dtype for own in model.double().parameters()} == {torch.float64}


def test_a_branch_that_broadcasts_is_a_step_at_any_batch_size():
    plain = GPT(lambda block, x: pre(block, x) + block.ln_1.shift.sin().expand(1, 7, -1))
    model = rewired(plain, "pre")
    for ids in IDS, IDS[:1]:
        assert_close(model(ids), plain(ids))


def test_under_one_stream_a_block_may_keep_its_last_sum():
    def keeping(block, x):
        block.kept = pre(block, x)
        return block.kept

    plain = GPT(keeping)
    model, design = rewired(plain, "pre"), rewired(plain, "mhc")
    plain(IDS), model(IDS), design(IDS)
    assert torch.equal(model.transformer.h[0].kept.mean(), plain.transformer.h[0].kept.mean())
    with pytest.raises(RuntimeError, match="has no values"):
        design.transformer.h[0].kept.mean()


def test_a_final_norm_that_is_not_obvious_is_the_users_choice():
    plain = GPT(between=torch.tanh, depth=1)
    with pytest.raises(ValueError, match=r"pass final_norm='transformer.ln_f'.* pass final_norm=\[\]"):
        rewired(plain, "post")
    x = post(plain.transformer.h[0], plain.transformer.wte(IDS)).tanh()
    assert_close(rewired(plain, "post", final_norm="transformer.ln_f")(IDS), plain.lm_head(x))
    assert_close(rewired(plain, "post", final_norm=[])(IDS), plain.lm_head(plain.transformer.ln_f(x)))


def test_one_line_says_what_was_done(caplog):
    caplog.set_level("INFO", "blocks")
    model = GPT()
    moved = (rewired(model, "post")(IDS) - model(IDS)).norm() / model(IDS).norm()
    assert caplog.messages == [
        "rewire found 8 pre-LN residual connections in 4 blocks, starting at transformer.h.0. "
        "It kept 0 norms in place, moved 8, added 0, "
        f"and left 1 unused and frozen. On the example, the outputs changed by {moved:.2g} times their size."
    ]


def test_deepnorms_initial_scale_is_applied_to_the_named_weights_or_not_at_all():
    model = GPT()
    assert_close(weights_of(rewired(model, "deepnorm", scaled_weights=[])), model.state_dict(), **EXACT)
    with pytest.raises(ValueError, match=r"pass scaled_weights=\[\]"):
        rewired(model, "deepnorm", scaled_weights=None)
    block = rewired(model, "deepnorm", scaled_weights=[("attn.c_attn.weight", slice(2 * DIM, None))]).transformer.h[1]
    ratios = block.attn.c_attn.weight / model.transformer.h[1].attn.c_attn.weight
    assert ratios[:, 0].tolist() == pytest.approx([1] * 2 * DIM + [32**-0.25] * DIM)


@pytest.mark.parametrize("ordering", ["post", "sandwich", "rezero", "mhc", "attnres"])
def test_copies_checkpointing_and_convert(ordering):
    model = disturb(rewired(GPT(), ordering), 0.1)
    expected = results(model)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert isinstance(twin.transformer.h[0], type(GPT().transformer.h[0]))
        assert_close(results(twin), expected, **EXACT)  # So a copy borrows its own norms.

    def checkpointed(ids, reentrant):
        x = model.transformer.wte(ids)
        for block in model.transformer.h:
            x = (
                checkpoint(block, x=x, use_reentrant=False)
                if not reentrant
                else checkpoint(block, x, use_reentrant=True)
            )
        return model.lm_head(model.transformer.ln_f(x))

    assert_close(results(model, functools.partial(checkpointed, reentrant=False)), expected)
    upstream = torch.randn(expected[0].shape, generator=torch.Generator().manual_seed(1))
    checkpointed(IDS, reentrant=True).backward(upstream)
    assert_close([parameter.grad for parameter in trained(model)], expected[1:])
    assert_close(torch.autocast("cpu", torch.bfloat16)(model)(IDS).float(), expected[0], rtol=0.1, atol=0.1)


@pytest.mark.parametrize("convert_first", [False, True])
def test_convert_before_or_after(convert_first):
    x = torch.randn(2, 5, DIM)
    plain = randomize(nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 32, batch_first=True), 2)).eval()
    expected = blocks.rewire(copy.deepcopy(plain), "sandwich", example=(x,))(x)
    model = blocks.rewire(blocks.convert(plain, backend="fused") if convert_first else plain, "sandwich", example=(x,))
    blocks.convert(model, backend="fused")
    assert {isinstance(norm, blocks.LayerNorm) for norm in model.modules() if isinstance(norm, nn.LayerNorm)} == {True}
    assert runs_on_the_kernel(model, x)
    assert_close(model(x), expected)
    assert_close(blocks.revert(model)(x), expected)


def test_two_threads_inside_one_block_at_once():
    model, inputs, together = (
        disturb(rewired(GPT(), "mhc")),
        [IDS, IDS.flip(1)[:, :3]],
        threading.Barrier(2, timeout=60),
    )
    expected = [model(ids) for ids in inputs]

    def wait(*_):
        together.wait()

    for block in model.transformer.h:
        block.mlp.register_forward_pre_hook(wait)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(model, inputs)), expected, **EXACT)


@pytest.mark.slow
@pytest.mark.parametrize("wiring, ordering", [(pre, "mhc"), (post, "pre"), (branch, "post")])
def test_compiling(wiring, ordering, short_sinkhorn):
    model = disturb(rewired(GPT(wiring, depth=2), ordering), 0.1)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(results(model, compiled), results(model), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("ordering", ["mhc", "attnres"])
def test_the_diagnostics_of_a_design_start_as_the_models_own(ordering):
    def measured(model):
        with BlockMonitor(model.transformer.h) as monitor:
            model(IDS).sin().sum().backward()
        rises = loss_rises(model, model.transformer.h, lambda: model(IDS).sin().mean())
        return pd.DataFrame(monitor.rows).assign(rise=rises)[["variance", "angular_distance", "rise"]]

    plain = GPT()
    pd.testing.assert_frame_equal(measured(rewired(plain, ordering)), measured(plain), rtol=1e-2, atol=1e-4)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def test_a_block_that_is_a_sequential():
    steps = [Residual(nn.LayerNorm(DIM), nn.Linear(DIM, DIM)) for _ in range(4)]
    plain, x = nn.Sequential(nn.Sequential(*steps[:2]), nn.Sequential(*steps[2:])), torch.randn(2, 5, DIM)
    model = pickle.loads(pickle.dumps(blocks.rewire(copy.deepcopy(plain), "post", example=(x,))))
    assert_close(model(x), functools.reduce(lambda x, step: step[0](x + step[1](x)), steps, x))
    assert isinstance(model[0][-1], Residual)


def test_layers_names_the_blocks():
    model = GPT()
    expected = rewired(model, "sandwich")(IDS)
    for layers in (
        "transformer.h",
        "transformer.h.*",
        ["transformer.h"],
        [f"transformer.h.{number}" for number in range(4)],
    ):
        assert torch.equal(rewired(model, "sandwich", layers=layers)(IDS), expected)
    blocks.rewire(model, "mhc", example={"ids": IDS}, layers=model.transformer.h[2:])
    assert [hasattr(block, "rewiring") for block in model.transformer.h] == [False, False, True, True]


def scaled_residual(block, x):
    return 2 * x + block.mlp(block.ln_1(x))


def reads_twice(block, x):
    return x + block.attn(block.ln_1(x)) * x.sigmoid()


def adds_aside(block, x):
    return block.ln_1(x + block.attn(x + torch.ones_like(x)))


def changes_it_in_place(block, x):
    x = block.ln_1(x + block.attn(x))
    x.mul_(2)
    return block.ln_2(x + block.mlp(x))


def takes_a_share(block, x):
    return torch.add(x, block.attn(block.ln_1(x)), alpha=0.5)


def changes_once_rewired(block, x):
    return x + block.mlp(block.ln_1(x)) * (2 if hasattr(block, "rewiring") else 1)


def returns_the_branch(block, x):
    return block.mlp(block.ln_2(x + block.attn(block.ln_1(x))))


@pytest.mark.parametrize(
    "build, ordering, reason",
    [
        (lambda: GPT(scaled_residual), "post", "scales the stream that it adds a branch to"),
        (lambda: GPT(takes_a_share), "post", "adds no branch"),
        (lambda: GPT(returns_the_branch), "post", "first result is not its first argument with branches added"),
        (lambda: GPT(reads_twice), "post", "both through a norm and directly"),
        (lambda: GPT(adds_aside), "pre", "does not go on with the result"),
        (lambda: GPT(lambda block, x: block.ln_1(x + block.attn(x + torch.ones(DIM)))), "pre", "does not go on with"),
        (lambda: GPT(lambda block, x: x + 0.1 * block.mlp(block.ln_1(x)).sin()), "sandwich", "would undo that"),
        (lambda: GPT(lambda block, x: pre(block, block.ln_1(x))), "post", "at another place than right after"),
        (lambda: GPT(lambda block, x: x + block.mlp(x)), "post", "no norm on the stream"),
        (lambda: GPT(lambda block, x: x + block.mlp(block.ln_1(x)) * torch.nan), "post", "not finite"),
        (
            lambda: GPT(lambda block, x: block.ln_1(x + block.mlp(block.ln_1(x)))),
            "post",
            "both ahead of a sublayer and after",
        ),
        (lambda: GPT(changes_it_in_place), "pre", "changes its stream in place"),
        (lambda: GPT(changes_once_rewired), "post", "differs from the old one by"),
        (GPT, "parallel", "cannot be made parallel"),
        (lambda: GPT(between=torch.tanh), "mhc", "may only be scaled and added to"),
        (lambda: GPT(between=lambda x: x.mul_(2)), "mhc", "not in place"),
    ],
)
def test_a_refusal_names_the_block_and_leaves_the_model_as_it_was(build, ordering, reason):
    def fingerprint():
        modules = [(type(own), list(vars(own)), len(own._forward_hooks), own.training) for own in model.modules()]
        return modules, [parameter.requires_grad for parameter in model.parameters()], repr(model)

    model = build().train()
    before, expected = fingerprint(), seeded(model, IDS)
    with pytest.raises(ValueError, match=f"Cannot rewire transformer.h.0: .*({reason})"):
        blocks.rewire(model, ordering, example=(IDS,))
    assert fingerprint() == before
    assert_close(seeded(model, IDS), expected, equal_nan=True, **EXACT)


def test_a_change_between_the_blocks_stays_under_an_ordering_of_one_stream():
    model = GPT(between=torch.tanh)
    assert torch.equal(rewired(model, "pre")(IDS), model(IDS))


def test_another_path_than_on_the_example_raises():
    model = rewired(GPT(), "mhc")
    for wiring, message in (
        (lambda block, x: x + block.attn(block.ln_1(x)), "did not return the sum of all its branches"),
        (lambda block, x: x + block.mlp(block.ln_2(x)), "for another sublayer"),
        (lambda block, x: pre(block, x) + torch.ones(DIM), "added more branches"),
        (lambda block, x: (x + torch.ones(DIM), pre(block, x))[1], "two sums of one stream"),
        (lambda block, x: pre(block, F.dropout(x)), "without the norm"),
    ):
        model.transformer.h[1].wiring = wiring
        with pytest.raises(RuntimeError, match=f"(transformer.h.1|ln_2) took another path .*{message}"):
            model(IDS)


def twice():
    model = GPT()
    model.transformer.h[1] = model.transformer.h[0]
    return model


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: blocks.rewire(GPT(), "post"), r"Pass example=\(x,\)"),
        (lambda: blocks.rewire(GPT(), "post", example=IDS), "must be a tuple or a dict"),
        (lambda: blocks.rewire(GPT, "post"), "takes a torch.nn.Module"),
        (lambda: rewired(GPT(), "prenorm"), "got 'prenorm'"),
        (lambda: rewired(rewired(GPT(), "post"), "pre"), "rewired already"),
        (lambda: rewired(GPT(), "pre", layers=["transformer.h.1", "transformer.h.0"]), "in another order"),
        (lambda: rewired(twice(), "pre"), "it ran 2 times"),
        (lambda: rewired(nn.Embedding(20, DIM), "pre"), "ran no list of modules"),
        (lambda: rewired(GPT(), "pre", layers="transformer.layers"), "no such module"),
        (lambda: rewired(GPT(), "pre", layers=GPT().transformer.h), "not a module inside the model"),
        (lambda: rewired(GPT(), "post", final_norm="lm_head"), "ran no such norm"),
        (lambda: rewired(GPT(), "pre", layers=3), "must be a list of blocks"),
        (lambda: rewired(GPT(), "deepnorm", scaled_weights=["v_proj.weight"]), "'v_proj.weight'"),
        (
            lambda: blocks.rewire(blocks.TransformerStack(4, 2, 1), "pre", example=(torch.ones(2, 4),)),
            "where you build",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

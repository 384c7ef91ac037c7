"""The designs against their equations, and a user's own design. test_placements.py has the models'."""

import runpy

import pandas as pd
import pytest
import torch
from blocks.experiments.benchmark.model_costs import saved_bytes
from blocks.experiments.diagnostics import BlockMonitor
from blocks.experiments.trained import load_model
from blocks.experiments.training.optimizers import adamw
from helpers import (
    DESIGNS,
    EVERY_ORDERING,
    HERE,
    ROOT,
    TINY,
    disturb,
    peak_bytes,
    read_result,
    seeded,
    settings_for,
    with_gradients,
)
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks
from blocks import AttentionResiduals, SublayerWrapper, TransformerStack, final_norm

DIM = 16
Interpolate = runpy.run_path(str(ROOT / "tests/blocks/interpolate/interpolate.py"))["Interpolate"]
Shortcut = runpy.run_path(str(ROOT / "docs/shortcut/shortcut.py"))["Shortcut"]
both_backends = pytest.mark.parametrize("backend", ["auto", "reference"])


def steps(stack):
    for block in stack.blocks:
        yield block.attention_residual, block.attention
        yield block.feed_forward_residual, block.feed_forward


def norm(module, x):
    return F.layer_norm(x, (DIM,), module.weight, module.bias)


def hyper_connections(stack, x, n):
    """Equations 8 to 13 of arXiv 2409.19606, one stream at a time."""
    h = [x] * n
    for wrapper, sublayer in steps(stack):
        design = wrapper.design
        static, dynamic = design.bias.view(n, n + 2), [torch.tanh(norm(design.norm, s) @ design.weight.T) for s in h]
        alpha = [static[i, : n + 1] + design.scale[0] * dynamic[i][..., : n + 1] for i in range(n)]
        beta = [static[i, -1] + design.scale[1] * dynamic[i][..., -1:] for i in range(n)]
        read, *mixed = (sum(alpha[i][..., [j]] * h[i] for i in range(n)) for j in range(n + 1))
        f = sublayer(norm(wrapper.norm_in, read))
        h = [mixed[j] + beta[j] * f for j in range(n)]
    return norm(stack.final_norm.norm, sum(h))


def identity_hyper_connections(stack, x, n):
    def weights(design, part):
        rows = slice(part * n, (part + 1) * n)
        z = F.rms_norm(torch.cat(h, -1), (n * DIM,), eps=1e-5) @ design.weight[rows].T
        return torch.sigmoid(design.scale[part] * z + design.bias[rows]).split(1, -1)

    def read(design):
        return sum((weight + 1e-6) * stream for weight, stream in zip(weights(design, 0), h, strict=True))

    h = [x] * n
    for wrapper, sublayer in steps(stack):
        f = sublayer(norm(wrapper.norm_in, read(wrapper.design)))
        h = [stream + 2 * weight * f for weight, stream in zip(weights(wrapper.design, 1), h, strict=True)]
    return norm(stack.final_norm.norm, read(stack.final_norm.design))


def attention_residuals(stack, x, group):
    """With a list of sources, as in arXiv 2603.15031."""

    def read(query):
        if query is None:
            return x
        stacked = torch.stack(sources, -2)
        return ((F.rms_norm(stacked, (DIM,), eps=1e-5) @ query).softmax(-1)[..., None, :] @ stacked).squeeze(-2)

    sources = [x]
    for k, (wrapper, sublayer) in enumerate(steps(stack)):
        f = sublayer(norm(wrapper.norm_in, read(wrapper.design.query)))
        sources.append(f if k % group == 0 else sources.pop() + f)
    return norm(stack.final_norm.norm, read(stack.final_norm.design.query))


def interpolation(stack, x, _):
    for wrapper, sublayer in steps(stack):
        x = x + wrapper.design.a * (norm(wrapper.norm_branch, sublayer(norm(wrapper.norm_in, x))) - x)
    return norm(stack.final_norm.norm, x)


def shortcut(stack, x, _):
    x0 = x
    for wrapper, sublayer in steps(stack):
        x = wrapper.design.a * x + wrapper.design.b * x0
        x = x + sublayer(norm(wrapper.norm_in, x))
    return norm(stack.final_norm.norm, x)


@both_backends
@pytest.mark.parametrize(
    "ordering, equations, option",
    [
        ("hc", hyper_connections, 4),
        *((blocks.HyperConnections(streams=n), hyper_connections, n) for n in (1, 3)),
        ("attnres", attention_residuals, 1),
        *((AttentionResiduals(group=group), attention_residuals, group) for group in (2, 4, 9)),
        (Interpolate, interpolation, None),
        (Shortcut, shortcut, None),
    ],
)
def test_outputs_and_gradients_match_the_equations(ordering, equations, option, backend):
    stack = disturb(TransformerStack(DIM, 2, 3, ordering, backend=backend, activation="gelu"))
    x = torch.randn(3, 7, DIM, requires_grad=True)
    tensors = [x, *stack.parameters()]
    found, expected = with_gradients(stack(x), tensors), with_gradients(equations(stack, x, option), tensors)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=1e-4 * max(theirs.abs().max().item(), 1))


@both_backends
@pytest.mark.parametrize("n", [1, 3, 4])
@pytest.mark.parametrize("dtype, within", [(torch.float64, 1e-11), (torch.float32, 1e-4)], ids=str)
def test_ihc_equals_its_equation(dtype, within, n, backend):
    ordering = blocks.IdentityHyperConnections(streams=n)
    stack = disturb(TransformerStack(DIM, 2, 3, ordering, backend=backend, activation="gelu", dtype=dtype))
    x = torch.randn(3, 7, DIM, dtype=dtype, requires_grad=True)
    tensors = [x, *stack.parameters()]
    expected = with_gradients(identity_hyper_connections(stack, x, n), tensors)
    for ours, theirs in zip(with_gradients(stack(x), tensors), expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=within * max(theirs.abs().max().item(), 1))


def test_ihc_starts_with_the_parameters_of_mhc_without_those_of_the_mix():
    ihc, mhc = (seeded(TransformerStack, DIM, 2, 3, own).state_dict() for own in ("ihc", "mhc"))
    assert_close(ihc, {key: values[: len(ihc[key])] for key, values in mhc.items()}, rtol=0, atol=0)
    assert ihc["blocks.0.attention_residual.design.weight"].shape == (8, 4 * DIM)


@pytest.mark.parametrize("name", ["layer", "rms"])
@pytest.mark.parametrize("ordering", ["hc", "mhc", "ihc", "attnres", AttentionResiduals(group=3)])
def test_a_design_starts_as_pre(ordering, name):
    x = torch.randn(2, 5, DIM, requires_grad=True)
    pre, stack = (seeded(TransformerStack, DIM, 2, 4, own, name, eps=1e-9) for own in ("pre", ordering))
    assert_close(with_gradients(stack(x), x), with_gradients(pre(x), x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("eps, least, most", [(1e-5, 0.3, 0.6), (1e-12, 0, 1e-4)])
def test_with_small_embeddings_eps_keeps_attnres_from_starting_as_pre(eps, least, most):
    x, options = 0.02 * torch.randn(8, 32, 32), {"init": "normal", "causal": True, "eps": eps}
    pre, attnres = (seeded(TransformerStack, 32, 2, 12, own, "rms", **options)(x) for own in ("pre", "attnres"))
    assert least <= (attnres - pre).norm() / pre.norm() < most


@pytest.mark.parametrize("ordering", DESIGNS)
def test_training_tells_the_streams_or_the_sources_apart(ordering):
    stack, (x, target), states = TransformerStack(DIM, 2, 2, ordering), torch.randn(2, 4, 5, DIM), []
    stack.blocks[-1].register_forward_hook(lambda _, inputs, state: states.append(state.detach()))
    optimizer = torch.optim.Adam(stack.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        F.mse_loss(stack(x), target).backward()
        optimizer.step()
    if ordering == "attnres":
        weights = (F.rms_norm(states[-1], (DIM,)) @ stack.final_norm.design.query).softmax(0)
        assert weights.std(0).mean() > 0.01
    else:
        assert min(torch.pdist(states[-1].movedim(-2, 0).flatten(1))) > 0.1
        assert ordering == "gated" or states[0].std(-2).max() < 1e-4


@pytest.mark.parametrize("ordering", DESIGNS)
def test_one_seed_gives_every_design_the_same_sublayers(ordering):
    pre, stack, again, other = (
        seeded(TransformerStack, DIM, 2, 2, own, seed=seed).state_dict()
        for seed, own in ((1, "pre"), (1, ordering), (1, ordering), (2, ordering))
    )
    sublayers = [key for key in pre if "norm" not in key]
    assert_close([stack[key] for key in sublayers], [pre[key] for key in sublayers], rtol=0, atol=0)
    assert_close(stack, again, rtol=0, atol=0)
    drawn = [values[key][0, 0].item() for values in (stack, other) for key in stack if key.endswith(("down", "up"))]
    assert len(set(drawn)) == (20 if ordering == "gated" else 0)


@pytest.mark.parametrize(
    "ordering, matrices",
    [
        ("hc", {"weight"}),
        ("mhc", {"weight"}),
        ("ihc", {"weight"}),
        ("attnres", set()),
        ("gated", {"down", "up", "inject"}),
    ],
)
def test_only_the_designs_matrices_decay(ordering, matrices):
    stack = TransformerStack(DIM, 2, 1, ordering)
    groups = adamw(stack.parameters(), settings_for("experiment=train", "optim.weight_decay=0.1").optim).param_groups
    decayed = {parameter for group in groups if group["weight_decay"] for parameter in group["params"]}
    names = {name.rpartition("design.")[2] for name, parameter in stack.named_parameters() if parameter in decayed}
    linear_maps = {f"{name}.weight" for name, module in stack.named_modules() if isinstance(module, nn.Linear)}
    assert names == matrices | linear_maps


def test_gated_takes_its_rank():
    stack = TransformerStack(DIM, 2, 1, blocks.GatedStreams(streams=3, rank=5))
    assert [value.shape for key, value in stack.state_dict().items() if key.endswith("down")] == [(5, 3 * DIM)] * 3


def test_gated_ignores_the_norm():
    x = torch.randn(2, 5, DIM)
    assert torch.equal(*(seeded(TransformerStack, DIM, 2, 2, "gated", n)(x) for n in ("layer", "dyt")))


@pytest.mark.parametrize("ordering", [*DESIGNS, Interpolate, Shortcut])
def test_padding_is_hidden_and_measured_blocks_are_unchanged(ordering):
    stack, x = disturb(TransformerStack(DIM, 2, 3, ordering)), torch.randn(2, 5, DIM)
    with BlockMonitor(stack) as monitor:
        y = stack(x, padding_mask=(torch.arange(5) >= 3).expand(2, 5))
        y.sin().sum().backward()
    assert_close(y[:, :3], stack(x[:, :3]), rtol=1e-4, atol=1e-4)
    assert (pd.DataFrame(monitor.rows).drop(columns="block") > 0).all(axis=None)


@pytest.mark.parametrize("ordering", ["hc", "mhc", "ihc", "attnres"])
def test_the_diagnostics_start_as_pres(ordering):
    x, found = torch.randn(4, 4, DIM), []
    for own in "pre", ordering:
        with BlockMonitor(stack := seeded(TransformerStack, DIM, 2, 3, own)) as monitor:
            stack(x)
        found.append([row[name] for row in monitor.rows for name in ("variance", "angular_distance")])
    assert found[1] == pytest.approx(found[0], rel=1e-3)


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("backend, numbers", [("auto", 0), ("reference", 4.25)])
def test_attnres_keeps_memory_linear_in_depth(backend, numbers, group):
    """The tensor operations also keep four numbers and a flag for each row of each read, whatever the width."""
    x = torch.randn(1, 64)
    stacks = (TransformerStack(64, 2, depth, AttentionResiduals(group=group), backend=backend) for depth in (4, 8, 12))
    shallow, middle, deep = (saved_bytes(stack, x) for stack in stacks)
    assert 0 <= (deep - middle) - (middle - shallow) <= 8 * 8 * 4 * numbers  # Eight more reads of eight more rows.


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_attnres_copies_no_state_and_needs_less_memory(reentrant):
    x, storages = torch.randn(4, 64, DIM, requires_grad=True), []

    def step(depth, checkpointed):
        stack, state = TransformerStack(DIM, 2, depth, "attnres"), x
        for block in stack.blocks:
            block.attention_residual.register_forward_hook(lambda _, inputs, state: storages.append(state.data_ptr()))
            state = checkpoint(block, state, use_reentrant=reentrant) if checkpointed else block(state)
        stack.final_norm(state).square().sum().backward()

    step(6, checkpointed=True)
    assert storages[6:-1] == storages[:5]  # Only the first block, which runs last, starts a state of its own.
    shallow, deep = (peak_bytes(lambda depth=depth: step(depth, checkpointed=True)) for depth in (8, 16))
    assert deep <= min(2 * shallow, 0.6 * peak_bytes(lambda: step(16, checkpointed=False)))


def test_a_copy_of_the_state_reserves_little_room():
    stack, x = TransformerStack(DIM, 2, 12, "attnres"), torch.randn(2, 5, DIM)
    state = stack.blocks[1](stack.blocks[0](x).clone())
    assert state.untyped_storage().nbytes() == 6 * x.nbytes


def test_a_state_can_be_continued_twice():
    stack, x = disturb(TransformerStack(DIM, 2, 2, "attnres")), torch.randn(2, 5, DIM, requires_grad=True)
    mask = (torch.arange(5) >= 3).expand(2, 5)
    state = stack.blocks[0](x)
    both = [stack.blocks[1](state, padding_mask) for padding_mask in (None, mask)]
    alone = [stack.blocks[1](stack.blocks[0](x), padding_mask) for padding_mask in (None, mask)]
    assert_close(with_gradients(torch.stack(both), x), with_gradients(torch.stack(alone), x))


@pytest.mark.parametrize(
    "call, message",
    [
        *((lambda own=own: SublayerWrapper(4, own, depth=2, sublayer=0), "Pass layer=") for own in DESIGNS),
        *((lambda own=own: SublayerWrapper(4, own, depth=2, layer=0), "Pass sublayer=") for own in DESIGNS),
        *((lambda own=own: final_norm(4, own), "Pass depth=") for own in DESIGNS),
        *((lambda own=own: final_norm(4, own, depth=3)(torch.ones(2, 5, 4)), "wrapper's state") for own in DESIGNS),
        *((lambda own=own: TransformerStack(4, 2, 2, own).blocks[1](torch.ones(2, 5, 4)), "state") for own in DESIGNS),
        (lambda: SublayerWrapper(4, "attnres", layer=0, sublayer=0), "Pass depth="),
        (lambda: SublayerWrapper(4, "gated", layer=0, sublayer=0)(torch.ones(4), torch.ones(4)), "the sublayer itself"),
        (lambda: SublayerWrapper(4, "hc", layer=0, sublayer=0)([1.0] * 4, torch.sin), "one torch.Tensor, got list"),
        (lambda: SublayerWrapper(4, "hc", layer=0, sublayer=0)(torch.ones(4), torch.sum), "must have shape"),
        *(
            (lambda own=own: SublayerWrapper(4, own, layer=0, depth=1, sublayer=0)(torch.ones(3, 6), torch.sin), "6\\)")
            for own in DESIGNS
        ),
        (lambda: TransformerStack(4, 2, 1, "mhc", residual_scale=2), "takes no residual_scale"),
        (lambda: TransformerStack(4, 2, 1, blocks.HyperConnections), r"HyperConnections\(\)"),
        (lambda: TransformerStack(4, 2, 1, nn.Identity()), "a new design for each place"),
        (lambda: blocks.GatedStreams(streams=0), "streams must be at least 1"),
        (lambda: blocks.GatedStreams(rank=0), "rank must be at least 1"),
        (lambda: AttentionResiduals(group=1.5), "group must be an integer"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
def test_the_lab_sweeps_the_options_and_a_users_design(addnorm):
    choices = ["ordering=mhc,attnres,interpolate", "ordering.streams=2,4", "ordering.group=2", "ordering.start=0.5"]
    addnorm(
        "--config-dir", ROOT / "tests/blocks/interpolate", *HERE, *choices, "trainer.keep_checkpoints=true"
    ).succeeded()
    runs = pd.read_csv("sweep/runs.csv").set_index("variant")
    assert list(runs.index) == ["attnres/layer", "interpolate/layer", "mhc/layer[streams=2]", "mhc/layer[streams=4]"]
    attnres, own, two, _ = (load_model(f"sweep/{run}")[0].stack.blocks[0].attention_residual.design for run in runs.run)
    assert (attnres.group, two.count) == (2, 2)
    assert 0 < (own.a - 0.5).abs().max() < 0.02


@pytest.mark.slow
def test_a_users_architecture_takes_every_design(addnorm):
    choices = ["architecture=llama", "ordering=pre," + ",".join(DESIGNS)]
    addnorm("--config-dir", ROOT / "docs/llama", *HERE, *choices).succeeded()
    runs = pd.read_csv("sweep/runs.csv").set_index("ordering")
    assert runs.val_loss.nunique() == len(DESIGNS) + 1
    assert list(runs.initial_loss[["hc", "mhc", "attnres"]]) == pytest.approx([runs.initial_loss.pre] * 3, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("ordering", DESIGNS)
def test_the_toy_follows_a_design(addnorm, ordering):
    addnorm(f"ordering={ordering}", "out=toy").succeeded()
    assert read_result("toy")["change_when_others_perturbed"] < 1e-12


def test_the_lab_names_a_wrong_option(addnorm):
    output = addnorm("experiment=train", *TINY, "ordering=hc", "ordering.streams=0").refused()
    assert "ordering.streams must be at least 1" in output


def test_the_lab_has_an_option_for_every_ordering():
    assert list(blocks.residual.NAMED) == EVERY_ORDERING
    assert {path.stem for path in (ROOT / "configs/ordering").iterdir()} == set(EVERY_ORDERING)


def test_the_lab_takes_the_rank_of_gated(addnorm):
    addnorm("experiment=train", *TINY, "ordering=gated", "ordering.rank=3", "out=run").succeeded()
    assert len(load_model("run")[0].stack.final_norm.design.down) == 3

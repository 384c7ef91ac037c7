"""Two CPU processes over loopback. Each runs `check_rank`."""

import copy
import functools

import pytest
import torch
from helpers import (
    DESIGNS,
    disturb,
    inputs,
    kernel_calls,
    on_ranks,
    oracle,
    randomize,
    seeded,
)
from torch import distributed
from torch.testing import assert_close

import blocks


def check_data_parallel(wrap, whole):
    torch.manual_seed(0)
    alone = randomize(blocks.TransformerStack(16, 2, 4, "mix"))
    (x, upstream), rank = torch.randn(2, 4, 5, 16), distributed.get_rank()
    shared = wrap(copy.deepcopy(alone))
    with kernel_calls() as calls:
        shared(x[rank::2]).backward(upstream[rank::2])
    assert calls == ["forward"] * 9 + ["backward"] * 9
    for norm in alone.modules():
        norm.backend = "reference"
    alone(x).backward(upstream / 2)
    assert_close([whole(p.grad) for p in shared.parameters()], [p.grad for p in alone.parameters()])


def check_design(build, wrap, whole):
    torch.manual_seed(0)
    alone = disturb(build(), 0.1)
    (x, upstream), rank = torch.randn(2, 4, 5, 16), distributed.get_rank()
    shared = wrap(copy.deepcopy(alone))
    for _ in range(2):  # DDP finds an unused parameter only in the second pass.
        shared(x[rank::2]).backward(upstream[rank::2])
    alone(x).backward(upstream)
    found = [whole(p.grad) for p in shared.parameters()]
    assert_close(found, [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-4)


def reset(model):
    torch.manual_seed(0)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    return model


def check_sharded_start(ordering, shard, **options):
    """FSDP2's recipe: build on the meta device, shard, and only then initialise."""
    late = shard(blocks.TransformerStack(128, 2, 8, ordering, device="meta", **options)).to_empty(device="cpu")
    for parameter in late.parameters():
        parameter.detach().fill_(torch.nan)
    early, drawn = reset(blocks.TransformerStack(128, 2, 8, ordering, **options)), reset(late)
    for name, parameter in drawn.named_parameters():
        found, expected = parameter.full_tensor(), early.get_parameter(name)
        if found.dim() == 1 or not expected.any():
            assert torch.equal(found, expected), name
        else:  # A shard is drawn on its own, so only the deviation can agree, here for each 64 rows.
            deviations = [[rows.std().item() for rows in weight.split(64)] for weight in (found, expected)]
            assert deviations[0] == pytest.approx(deviations[1], rel=0.1), name
    return late


def check_sharded_design(ordering, shard):
    """A design's own parameters are not drawn shard by shard, so they start exactly as without sharding."""

    def build(**options):
        return blocks.Stack(15, [dict(a=torch.nn.Identity(), b=torch.nn.Identity())] * 2, ordering, **options)

    late = seeded(shard(build(device="meta")).to_empty, device="cpu")
    early, x = seeded(build), torch.randn(2, 5, 15)
    for name, parameter in late.named_parameters():
        assert torch.equal(parameter.full_tensor(), early.get_parameter(name))
    assert_close(late(x), early(x))


def own_stack(ordering, **options):
    layers = [{name: torch.nn.Linear(16, 16) for name in names} for names in ("ac", "abc")]
    scaled_weights = {"a": [("weight", slice(4, None))], "b": ["weight"], "c": []}
    return blocks.Stack(16, layers, ordering, scaled_weights=scaled_weights, **options)


def check_sharded_scaling(shard):
    with torch.device("meta"):
        late = shard(own_stack("deepnorm"))
    before = reset(late.to_empty(device="cpu")).blocks[0].a.weight.full_tensor()
    late.scale_init_()
    assert_close(late.blocks[0].a.weight.full_tensor(), torch.cat([before[:4], before[4:] * 20**-0.25]))
    with pytest.raises(ValueError, match="slice of a sharded weight is a copy"):
        late.blocks[0].a_residual.scale_init_(late.blocks[0].a.weight[4:])


def check_mixed_precision(ordering, shard):
    """FSDP2 gathers float32 parameters as bfloat16, and the stream stays float32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    torch.manual_seed(0)
    alone = disturb(blocks.TransformerStack(16, 2, 2, ordering, causal=True, stream_dtype=torch.float32), 0.1)
    policy = MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=False)
    blocks.convert(alone, backend="reference")
    shared, x = shard(copy.deepcopy(alone), mp_policy=policy), torch.randn(2, 5, 16)
    with pytest.raises(ValueError, match="cast_forward_inputs=False"):
        shard(copy.deepcopy(alone), mp_policy=MixedPrecisionPolicy(torch.bfloat16))(x)
    expected, cache = alone.bfloat16()(x), shared.new_cache()
    assert torch.equal(shared(x), expected)
    assert_close(torch.cat([shared(part, cache=cache) for part in x.split(3, 1)], 1), expected, rtol=0.05, atol=0.05)


def check_rewired(ordering, mesh):
    from conversion.own_models import GPT
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        for module in *model.transformer.h, model:
            fully_shard(module, mesh=mesh)
        return model

    torch.manual_seed(0)
    ids, upstream, rank = torch.randint(20, (4, 5)), torch.randn(4, 5, 20), distributed.get_rank()
    alone = disturb(blocks.rewire(GPT(depth=2), ordering, example=(ids,)), 0.1)
    copies = [torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone)), shard(copy.deepcopy(alone))]
    alone(ids).backward(upstream)
    for shared in copies:
        for _ in range(2):
            shared(ids[rank::2]).backward(upstream[rank::2])
        found = [p.grad.full_tensor() if hasattr(p.grad, "placements") else p.grad for p in shared.parameters()]
        assert_close(found, [p.grad for p in alone.parameters()], rtol=1e-4, atol=1e-4)

    half = copy.deepcopy(alone).bfloat16()
    expected = half(ids)
    for name, module in list(half.named_modules()):
        if name.endswith(".design"):
            fully_shard(module, mesh=mesh)
    found = shard(half)(ids)
    assert torch.equal(found, expected)
    found.backward(upstream.bfloat16())
    assert all(p.grad.dtype == p.dtype for p in half.parameters() if p.requires_grad)


def check_split_features(mesh):
    """Each rank gets the whole result, as from PyTorch's norms."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor

    x, upstream = torch.randn(2, 4, 6, 16)
    spreads = [distribute_tensor(x, mesh, [Shard(axis)]) for axis in (2, -1, 1)]
    spreads.append(DTensor.from_local(x / 2, mesh, [Partial()]))
    for name, shape in ("LayerNorm", 16), ("RMSNorm", 16), ("LayerNorm", (6, 16)):
        theirs, ours = randomize(getattr(torch.nn, name)(shape)), getattr(blocks, name)(shape)
        ours.load_state_dict(theirs.state_dict())
        distribute_module(ours, mesh)
        whole = x.clone().requires_grad_()
        expected = theirs(whole)
        gradients = torch.autograd.grad(expected, [whole, theirs.weight], upstream)
        for spread in spreads if shape != 16 else spreads[:2] + spreads[3:]:
            y = ours(spread.requires_grad_())
            assert y.placements == (Replicate(),)
            assert_close(y.to_local(), expected)
            found = torch.autograd.grad(y, [spread, ours.weight], distribute_tensor(upstream, mesh, [Shard(2)]))
            assert_close([gradient.full_tensor() for gradient in found], list(gradients))


def check_compiled(mesh, shard):
    """Under FSDP2 the kernel runs inside the graphs, and a DTensor stays sharded in tensor operations."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    alone = randomize(blocks.TransformerStack(64, 2, 1, "post"))
    (x, upstream), rank = torch.randn(2, 32, 32, 64), distributed.get_rank()
    shared = copy.deepcopy(alone)
    shared.blocks[0].compile(backend="aot_eager")
    with kernel_calls() as calls:
        shard(shared)(x[rank::2]).backward(upstream[rank::2])
    assert calls == ["forward"] * 2 + ["backward"] * 2
    alone(x).backward(upstream / 2)
    found = [parameter.grad.full_tensor() for parameter in shared.parameters()]
    assert_close(found, [parameter.grad for parameter in alone.parameters()], rtol=1e-4, atol=1e-4)

    tensors, places = inputs(32, 32, 64), [Shard(1), Shard(1), Replicate(), Replicate()]
    spread = [distribute_tensor(tensor, mesh, [place]) for tensor, place in zip(tensors, places, strict=True)]
    y = torch.compile(blocks.post_norm_residual, backend="aot_eager", fullgraph=True)(*spread)
    assert y.placements == (Shard(1),)
    gradients = torch.autograd.grad(y, spread, distribute_tensor(upstream, mesh, [Shard(1)]))
    expected = [oracle(*tensors), *torch.autograd.grad(oracle(*tensors), tensors, upstream)]
    assert_close([tensor.full_tensor() for tensor in (y, *gradients)], expected, rtol=1e-4, atol=1e-4)


def check_rank(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))

    def shard(stack, **options):
        for module in *stack.blocks, stack:
            fully_shard(module, mesh=mesh, **options)
        return stack

    check_data_parallel(torch.nn.parallel.DistributedDataParallel, lambda gradient: gradient)
    check_data_parallel(shard, lambda gradient: gradient.full_tensor())

    def shard_designs_too(stack):
        for name, module in list(stack.blocks.named_modules()):
            if name.endswith("design"):
                fully_shard(module, mesh=mesh)
        return shard(stack)

    for ordering in DESIGNS:
        check_design(functools.partial(own_stack, ordering), shard_designs_too, lambda gradient: gradient.full_tensor())
    for ordering in "rezero", *DESIGNS:
        preset = functools.partial(blocks.TransformerStack, 16, 2, 2, ordering)
        for build in preset, functools.partial(own_stack, ordering):
            check_design(build, torch.nn.parallel.DistributedDataParallel, lambda gradient: gradient)
            check_design(build, shard, lambda gradient: gradient.full_tensor())
        check_mixed_precision(ordering, shard)
    for ordering in "rezero", "sandwich", *DESIGNS:
        check_sharded_design(ordering, shard)
    values = check_sharded_start("deepnorm", shard).blocks[0].attention.qkv.weight.full_tensor()[256:]
    assert values.std().item() == pytest.approx(0.031, abs=0.001)
    check_sharded_start("deepnorm", shard, kv_heads=1, cross_attention=True, activation="swiglu")
    check_sharded_scaling(shard)
    for ordering in "post", "rezero", "mhc", "attnres":
        check_rewired(ordering, mesh)

    tensors, upstream = inputs(2, 6, 16), torch.randn(2, 6, 16)
    places = [Shard(1), Shard(1), Replicate(), Replicate(), Shard(1)]
    *spread, spread_upstream = (
        distribute_tensor(t, mesh, [p]) for t, p in zip([*tensors, upstream], places, strict=True)
    )
    for center in True, False:
        y, expected = blocks.add_norm(*spread, center=center)[0], oracle(*tensors, center=center)
        gradients = torch.autograd.grad(y, spread, spread_upstream)
        assert y.placements == gradients[0].placements == (Shard(1),)
        assert_close(
            [t.full_tensor() for t in (y, *gradients)], [expected, *torch.autograd.grad(expected, tensors, upstream)]
        )
    check_split_features(mesh)
    check_compiled(mesh, shard)


@pytest.mark.slow
def test_ddp_fsdp2_and_dtensor(tmp_path):
    on_ranks(2, tmp_path, check_rank)


def pretraining_model(kind, ordering, norm, mesh, backend=None):
    """Built as torchtitan builds it: on the meta device, checkpointed, compiled by block, sharded, and then drawn."""
    from conversion import pretraining_models
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = getattr(pretraining_models, kind)()
    blocks.rewire(model, ordering, norm=norm, example=(torch.zeros(1, 5, dtype=torch.long),))
    layers = model.layers if kind == "Titan" else model.transformer.h
    for name, layer in list(layers.named_children()):
        layer = checkpoint_wrapper(layer) if kind == "Titan" else layer
        layers.register_module(
            name, fully_shard(layer if backend is None else torch.compile(layer, backend=backend), mesh=mesh)
        )
    fully_shard(model, mesh=mesh).to_empty(device="cpu")
    seeded(model.init_weights, seed=distributed.get_rank())
    return model


def check_pretraining(rank, folder, stage, backend, *cases):
    from conversion import pretraining_models
    from conversion.test_rewire_pretraining import IDS, train
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
    from torch.distributed.tensor import init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    for case in cases:
        kind, ordering, norm = (*case.split("-"), None)[:3]
        model = pretraining_model(kind, ordering, norm, mesh, backend if stage == "train" else None)
        state = get_model_state_dict(model)
        if stage == "load":
            checkpoint.load(state, checkpoint_id=f"{folder}/{case}")
            set_model_state_dict(model, state)
            assert torch.equal(model(IDS), torch.load(f"{folder}/{case}-{rank}.pt"))
            continue
        if norm is None:
            plain = getattr(pretraining_models, kind)()
            plain.load_state_dict({key: state[key].full_tensor() for key in plain.state_dict()})
            assert_close(model(IDS), plain(IDS), rtol=2e-3, atol=2e-3)
        train(model)
        checkpoint.save(get_model_state_dict(model), checkpoint_id=f"{folder}/{case}")
        with torch.compiler.set_stance("force_eager"):
            torch.save(model(IDS), f"{folder}/{case}-{rank}.pt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend, cases",
    [
        ("eager", ["Titan-ihc"]),
        ("aot_eager", ["Chat-ihc"]),
        pytest.param("inductor", ["Titan-mhc", "Titan-ihc"], marks=pytest.mark.rare),
        pytest.param(
            "aot_eager", ["Chat-mhc", "Speedrun-ihc", "Speedrun-ihc-dyt", "Titan-pre-dyt"], marks=pytest.mark.rare
        ),
    ],
)
def test_from_the_meta_device_it_trains_sharded_and_compiled_and_new_processes_reload_it(
    backend, cases, tmp_path, short_sinkhorn
):
    for stage in "train", "load":
        on_ranks(2, tmp_path, check_pretraining, tmp_path, stage, backend, *cases)

"""Each design under PyTorch's features. test_distributed.py has DDP and FSDP2."""

import copy
import functools
import pickle

import pytest
import torch
from helpers import DESIGNS, disturb, needs_torchscript, seeded, with_gradients
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import blocks

DIM = 16
pytestmark = pytest.mark.parametrize("ordering", [*DESIGNS, blocks.AttentionResiduals(group=3)], ids=str)


def build(ordering, depth=2, **options):
    stack = disturb(blocks.TransformerStack(DIM, 2, depth, ordering, activation="gelu", **options), 0.1)
    return stack, torch.randn(2, 5, DIM, dtype=options.get("dtype")).requires_grad_()


def results(stack, x, run=None):
    """By `backward`, which reentrant checkpointing needs."""
    stack.zero_grad()
    x = x.detach().requires_grad_()
    y = stack(x) if run is None else run(x)
    y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y))
    return [y, x.grad, *(parameter.grad for parameter in stack.parameters())]


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_checkpointing_each_block(ordering, kind):
    keep_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"context_fn": keep_products} if kind == "selective" else {}
    stack, x = build(ordering, 3, dropout=0.2, drop_path=0.2)

    def run(state):
        for block in stack.blocks:
            state = checkpoint(block, state, use_reentrant=kind == "reentrant", **options)
        return stack.final_norm(state)

    assert_close(*(seeded(results, stack, x, own) for own in (run, stack)))


@pytest.mark.rare
def test_compiling_each_of_twelve_blocks(ordering, short_sinkhorn):
    stack, x = build(ordering, 12)
    expected = results(stack, x)
    torch.compiler.reset()
    for part in *stack.blocks, stack.final_norm:
        part.compile(fullgraph=True, backend="eager")  # With `fullgraph`, passing the limit of 8 graphs raises.
    assert_close(results(stack, x), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.rare
def test_compiling_a_whole_stack(ordering, short_sinkhorn):
    stack, x = build(ordering, 1)
    torch.compiler.reset()
    compiled = torch.compile(stack, fullgraph=True, backend="aot_eager")
    assert_close(results(stack, x, compiled), results(stack, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "transform",
    [
        torch.fx.symbolic_trace,
        copy.deepcopy,
        lambda stack: pickle.loads(pickle.dumps(stack)),
        pytest.param(
            lambda stack: torch.jit.trace(stack, torch.randn(2, 5, DIM), check_trace=False), marks=needs_torchscript
        ),
        lambda stack: torch.vmap(lambda x: stack(x[None])[0]),
    ],
    ids=["fx", "deepcopy", "pickle", "trace", "vmap"],
)
def test_copies_and_transforms(ordering, transform):
    stack, x = build(ordering)
    assert_close(with_gradients(transform(stack)(x), x), with_gradients(stack(x), x), rtol=1e-4, atol=1e-4)


def test_autocast_keeps_the_state_in_float32(ordering):
    (stack, x), states = build(ordering), []
    expected = results(stack, x)
    stack.blocks[0].register_forward_hook(lambda _, inputs, state: states.append(state.dtype))
    found = results(stack, x, torch.autocast("cpu", torch.bfloat16)(stack.forward))
    assert states == [torch.float32]
    assert_close(found[:2], expected[:2], rtol=0.1, atol=0.1)


def test_autocast_leaves_the_coefficients_alone(ordering, monkeypatch):
    """attnres has nothing to weigh in its first step, so this takes three."""
    if ordering == "gated":  # Under autocast it takes its tensor operations, so those are what must keep their bits.
        monkeypatch.setattr("blocks.kernels.steps._has_kernel", lambda *arguments: False)
    wrappers = [disturb(blocks.SublayerWrapper(DIM, ordering, layer=0, sublayer=k, sublayers=[3])) for k in range(3)]
    x, branches = torch.randn(5, DIM), torch.randn(3, 5, DIM)

    def run():
        state, found = x, []
        for wrapper, branch in zip(wrappers, branches, strict=True):
            tokens, kept = wrapper.read(state)
            state = wrapper.write(kept, branch)
            found += [state] if ordering == "gated" else [tokens, state]  # gated reads through matrix products.
        return found

    for backend in "auto", "reference":
        blocks.convert(torch.nn.ModuleList(wrappers), backend=backend)
        assert_close(torch.autocast("cpu", torch.bfloat16)(run)(), run(), rtol=0, atol=0)


@pytest.mark.parametrize("stream_dtype", [None, torch.float32], ids=str)
def test_a_bfloat16_model(ordering, stream_dtype):
    (stack, x), states = build(ordering, dtype=torch.bfloat16, stream_dtype=stream_dtype, backend="reference"), set()
    expected = results(copy.deepcopy(stack).float(), x.float())
    for block in stack.blocks:
        block.register_forward_hook(lambda _, inputs, state: states.add(state.dtype))
    found = results(stack, x)
    assert states == {stream_dtype or torch.bfloat16}
    assert {tensor.dtype for tensor in found} == {torch.bfloat16}
    assert_close([tensor.float() for tensor in found[:2]], expected[:2], rtol=0.15, atol=0.15)


def test_the_meta_device(ordering):
    expected = blocks.TransformerStack(DIM, 2, 3, ordering).state_dict()
    with torch.device("meta"):
        ambient = blocks.TransformerStack(DIM, 2, 3, ordering)
        named = blocks.TransformerStack(DIM, 2, 1, ordering, device="cpu")
    assert named(torch.randn(2, 5, DIM)).isfinite().all()
    for late in ambient, blocks.TransformerStack(DIM, 2, 3, ordering, device="meta"):
        assert late(torch.empty(2, 5, DIM, device="meta")).shape == (2, 5, DIM)
        for parameter in late.to_empty(device="cpu").parameters():
            parameter.detach().fill_(torch.nan)
        for module in late.modules():
            getattr(module, "reset_parameters", lambda: None)()
        for key, value in late.state_dict().items():
            if value.dim() > 1 and value.any():
                assert 0.6 < value.std() / expected[key].std() < 1.6
            else:
                assert torch.equal(value, expected[key])


def test_inference_mode_and_no_tokens(ordering):
    stack, x = build(ordering)
    with torch.inference_mode():
        y, state = stack(x), stack.blocks[0](x)
    assert torch.equal(y, stack(x))
    with torch.no_grad():
        assert torch.equal(y, stack.final_norm(stack.blocks[1](state)))
    assert not any(gradient.any() for gradient in results(stack, x[:0]))

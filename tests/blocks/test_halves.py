"""The wrapper's two halves, and what it must not guess: containers, the last norm and the sublayer's dtype."""

import collections
import copy
import functools

import pytest
import torch
from helpers import EVERY_ORDERING, disturb, kernel_calls, randomize, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import blocks
from blocks import SublayerWrapper, TransformerBlock, TransformerStack

DIM = 16
EXACT = {"rtol": 0, "atol": 0}
Named = collections.namedtuple("Named", "out rest")
ONE_FEATURE = torch.ones(2, 4), torch.ones(2, 1)
HALF = {"dtype": torch.bfloat16, "stream_dtype": torch.float32, "backend": "reference"}


@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_read_call_write_is_the_step(ordering):
    stack, x = disturb(TransformerStack(DIM, 2, 4, ordering)), torch.randn(2, 5, DIM, requires_grad=True)
    state = x
    for block in stack.blocks:
        steps = [(block.attention_residual, block.attention), (block.feed_forward_residual, block.feed_forward)]
        if ordering == "parallel":
            steps = [(block.attention_residual, lambda h, block=block: block.attention(h) + block.feed_forward(h))]
        for wrapper, sublayer in steps:
            tokens, kept = wrapper.read(state)
            assert tokens.shape == x.shape
            state = wrapper.write(kept, sublayer(tokens), gate=block.gate)
    tensors = [x, *stack.parameters()]
    assert_close(with_gradients(stack.final_norm(state), tensors), with_gradients(stack(x), tensors), **EXACT)


def test_a_gate_for_each_sample_applies_after_the_branchs_norm():
    wrapper, (x, branch), gate = SublayerWrapper(DIM, "sandwich"), torch.randn(2, 3, 5, DIM), torch.randn(3, 1, DIM)
    assert_close(wrapper.write(wrapper.read(x)[1], branch, gate=gate), x + gate * F.layer_norm(branch, (DIM,)))


def test_a_wrapper_whose_block_holds_its_gate_asks_for_it():
    block, x = randomize(TransformerBlock(DIM, 2, "rezero")), torch.randn(2, 5, DIM)
    for wrapper in block.attention_residual, block.feed_forward_residual:
        assert_close(wrapper(x, torch.sin, gate=block.gate), x + block.gate * x.sin())
        for call in wrapper, torch.fx.symbolic_trace(wrapper):
            with pytest.raises(ValueError, match="gate=block.gate"):
                call(x, torch.sin)


def test_a_users_own_module_may_stand_around_a_blocks_wrapper():
    class Around(nn.ModuleList):
        def forward(self, *arguments, **options):
            return self[0](*arguments, **options)

    block, x = TransformerBlock(DIM, 2), torch.randn(2, 5, DIM)
    expected = block(x)
    block.attention_residual = Around([block.attention_residual])
    assert torch.equal(block(x), expected)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: (y, "rest"),
        lambda y: [y, "rest"],
        lambda y: {"out": y, "rest": "rest"},
        lambda y: collections.OrderedDict(out=y, rest="rest"),
        lambda y: Named(y, "rest"),
        lambda y: Pair(y, "rest"),
        lambda y: torch.return_types.max([y, "rest"]),
    ],
    ids=["tuple", "list", "dict", "ordered", "named", "subclass", "return type"],
)
def test_a_container_comes_back_as_the_type_that_it_was(pack):
    wrapper, x = SublayerWrapper(DIM), torch.randn(3, DIM)
    given = pack(x.sin())
    for result in wrapper(x, lambda _: given), wrapper(x, given):
        first, rest = result.values() if isinstance(result, dict) else result
        assert type(result) is type(given)
        assert rest == "rest"
        assert torch.equal(first, wrapper(x, torch.sin))
    assert torch.equal(given["out" if isinstance(given, dict) else 0], x.sin())


def checkpointed(norm):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(norm)


@pytest.mark.parametrize("norm", ["layer", "rms", "rms1p", "dyt"])
@pytest.mark.parametrize("wrap", [nn.Sequential, checkpointed])
def test_the_last_norm_may_be_wrapped(wrap, norm):
    wrapper, x = randomize(SublayerWrapper(DIM, "post", norm)), torch.randn(3, DIM, requires_grad=True)
    tensors = [x, *wrapper.parameters()]
    expected = with_gradients(wrapper(x, torch.sin), tensors)
    wrapper.add_module("norm_out", wrap(wrapper.norm_out))
    assert_close(with_gradients(wrapper(x, torch.sin), tensors), expected)
    unwrapped = copy.deepcopy(wrapper)
    (unwrapped.norm_out,) = unwrapped.norm_out.children()
    assert_close(unwrapped(x, torch.sin), expected[0])
    assert_close(blocks.revert(wrapper)(x, torch.sin), expected[0])
    assert not any(isinstance(module, (blocks.LayerNorm, blocks.RMSNorm)) for module in wrapper.modules())


def test_the_last_norm_may_be_replaced_and_ours_gets_both_terms():
    wrapper, x, given = SublayerWrapper(DIM), torch.randn(3, DIM), []
    for norm in nn.LayerNorm(DIM), blocks.LayerNorm(DIM), blocks.PostNormResidual(DIM):
        wrapper.norm_out = norm
        norm.register_forward_pre_hook(lambda _, inputs: given.append(len(inputs)))
        assert_close(wrapper(x, torch.sin), F.layer_norm(x + x.sin(), (DIM,)))
    assert given == [1, 1, 2]


def to_float32(model, kinds):
    for module in model.modules():
        if isinstance(module, kinds):
            module.float()
    return model


NORMS = nn.LayerNorm, nn.RMSNorm


@pytest.mark.parametrize("stream_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("kinds", [NORMS, blocks.Design, SublayerWrapper], ids=["norms", "designs", "wrappers"])
@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_parts_of_a_half_model_may_be_float32(ordering, kinds, stream_dtype):
    half = disturb(TransformerStack(DIM, 2, 2, ordering, **HALF | {"stream_dtype": stream_dtype}), 0.1)
    x = torch.randn(2, 5, DIM).bfloat16()
    assert_close(to_float32(copy.deepcopy(half), kinds)(x), half(x), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("ordering", ["pre", "mhc", "gated", blocks.Ordering()], ids=str)
def test_a_function_gets_the_dtype_that_the_model_was_built_in_or_cast_to(ordering):
    def dtype_of_tokens(wrapper):
        return wrapper.read(torch.randn(3, DIM))[0].dtype

    build = functools.partial(SublayerWrapper, DIM, ordering, layer=0, sublayer=0, **HALF)
    assert dtype_of_tokens(to_float32(build(), (*NORMS, blocks.Design))) == torch.bfloat16
    assert dtype_of_tokens(nn.Sequential(build()).float()[0]) == torch.float32
    assert dtype_of_tokens(nn.Sequential(build(dtype=None)).half()[0]) == torch.float16
    assert dtype_of_tokens(build(device="meta").to_empty(device="cpu")) == torch.bfloat16


@pytest.mark.parametrize("built, loaded", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_a_stack_follows_parameters_that_were_swapped_without_a_cast(built, loaded):
    stack, x = TransformerStack(DIM, 2, 2, "pre", **HALF | {"dtype": built}), torch.randn(2, 5, DIM).to(loaded)
    expected = copy.deepcopy(stack).to(loaded)
    stack.load_state_dict(expected.state_dict(), assign=True)
    assert torch.equal(stack(x), expected(x))


def test_a_float64_stream_in_a_float32_model():
    stack, x = TransformerStack(DIM, 2, 2, "rezero", stream_dtype=torch.float64), torch.randn(2, 5, DIM)
    assert torch.equal(stack(x), x)
    bare = SublayerWrapper(DIM, blocks.Ordering(), stream_dtype=torch.float64)
    assert bare.read(x)[0].dtype == torch.float64


def test_skip_init_builds_a_block():
    assert nn.utils.skip_init(TransformerBlock, DIM, 2).attention.qkv.weight.is_cpu


@pytest.mark.parametrize("ordering", ["mhc", "gated"])
def test_convert_moves_the_norms_inside_a_design_too(ordering):
    stack, x = TransformerStack(DIM, 2, 1, ordering), torch.randn(2, 5, DIM)
    for backend, on_the_kernel in ("reference", False), ("auto", True):
        with kernel_calls() as calls:
            blocks.convert(stack, backend=backend)(x)
        assert bool(calls) == on_the_kernel


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: SublayerWrapper(4, norm="rms").norm_out(torch.ones(4)), "sublayer_output must be"),
        (lambda: blocks.PostNormResidual(4)(torch.ones(4)), "sublayer_output must be"),
        (lambda: SublayerWrapper(4)(torch.ones(4), torch.sin, gate=torch.ones(2, 4)), "gate must broadcast"),
        (lambda: SublayerWrapper(4).write(torch.ones(2, 4), torch.ones(4)), "second result of read"),
        (lambda: SublayerWrapper(4, blocks.Ordering(norm_out=True, layer_scale=1))(*ONE_FEATURE), "is broadcast"),
        (lambda: SublayerWrapper(4)(torch.ones(4), lambda x: ()), "output must be a torch.Tensor, got tuple"),
        (lambda: TransformerBlock(4, 2, qk_norm="False"), "qk_norm must be True or False, got 'False'"),
        (lambda: TransformerStack(4, 2, 1, causal="False"), "causal must be True or False"),
        (lambda: TransformerStack(4, 2, 1, cross_attention="no"), "cross_attention must be True or False"),
        (lambda: TransformerStack(4, 2, 1, "rezero", bias="False"), "bias must be True or False"),
        (lambda: blocks.final_norm(4, bias="False"), "bias must be True or False"),
        (lambda: blocks.PostNormResidual(4, bias="False"), "bias must be True or False"),
        (lambda: blocks.LayerNorm(4, elementwise_affine="False"), "elementwise_affine must be True or False"),
        (lambda: blocks.RMSNorm(4, elementwise_affine="False"), "elementwise_affine must be True or False"),
        (lambda: blocks.add_norm(*torch.ones(3, 4), center="False"), "center must be True or False"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

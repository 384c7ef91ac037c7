"""The preset as a whole Transformer: masks, cross-attention, shared keys and values, and the cache."""

import copy
import pickle

import pytest
import torch
from blocks.experiments.benchmark.model_costs import saved_bytes
from helpers import EVERY_ORDERING, disturb, randomize, with_gradients
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from blocks import TransformerBlock, TransformerStack
from blocks.transformer import masks

DIM, HEADS, TOKENS = 16, 4, 6
PADDING = torch.tensor([[False] * 6, [False, False, True, False, True, True]])
MEMORY_PADDING = torch.tensor([[False, False, True], [False] * 3])
FUTURE = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
MASKS = {
    "none": lambda: None,
    "causal": lambda: None,
    "bool": lambda: FUTURE,
    "float": lambda: nn.Transformer.generate_square_subsequent_mask(TOKENS) + torch.randn(TOKENS, TOKENS),
    "bool for each head": lambda: (torch.rand(2 * HEADS, TOKENS, TOKENS) < 0.5) & (torch.arange(TOKENS) > 0),
    "float for each head": lambda: torch.randn(2 * HEADS, TOKENS, TOKENS),
}


def copied(theirs, ordering, **options):
    """Our stack with the weights of PyTorch's encoder or decoder."""
    ours, state = TransformerStack(DIM, HEADS, 2, ordering, **options), {}
    place = {"post": "norm_out", "pre": "norm_in"}[ordering]
    for number, (layer, block) in enumerate(zip(theirs.layers, ours.blocks, strict=True)):
        for kind in "weight", "bias":
            own = {"attention.qkv": getattr(layer.self_attn, f"in_proj_{kind}")}
            modules = {"attention.output": layer.self_attn.out_proj}
            modules |= {"feed_forward.hidden": layer.linear1, "feed_forward.output": layer.linear2}
            for count, name in enumerate(block.names, 1):
                modules[f"{name}_residual.{place}"] = getattr(layer, f"norm{count}")
            if hasattr(layer, "multihead_attn"):
                packed = getattr(layer.multihead_attn, f"in_proj_{kind}")
                own |= {"cross_attention.query": packed[:DIM], "cross_attention.key_value": packed[DIM:]}
                modules["cross_attention.output"] = layer.multihead_attn.out_proj
            own |= {name: getattr(module, kind) for name, module in modules.items()}
            state |= {f"blocks.{number}.{name}.{kind}": value for name, value in own.items()}
    if theirs.norm is not None:
        state |= {f"final_norm.{key}": value for key, value in theirs.norm.state_dict().items()}
    ours.load_state_dict(state)
    return ours


@pytest.mark.filterwarnings("ignore:Support for mismatched", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("decodes", [False, True], ids=["encoder", "decoder"])
@pytest.mark.parametrize("ordering", ["post", "pre"])
def test_the_preset_equals_pytorchs_transformer(ordering, decodes, padded, mask):
    model = nn.Transformer(DIM, HEADS, 2, 2, 4 * DIM, 0.0, batch_first=True, norm_first=ordering == "pre")
    theirs = randomize(model.decoder if decodes else model.encoder)
    theirs.norm = theirs.norm if ordering == "pre" else None
    ours = copied(theirs, ordering, causal=mask == "causal", cross_attention=decodes)
    x, memory = torch.randn(2, TOKENS, DIM, requires_grad=True), torch.randn(2, 3, DIM, requires_grad=True)
    padding, memory_padding = (PADDING, MEMORY_PADDING) if padded else (None, None)
    attn_mask = MASKS[mask]()
    their_mask = FUTURE if mask == "causal" else attn_mask
    if decodes:
        found = ours(x, padding, attn_mask=attn_mask, memory=memory, memory_padding_mask=memory_padding)
        expected = theirs(x, memory, their_mask, None, padding, memory_padding)
    else:
        found, expected = ours(x, padding, attn_mask=attn_mask), theirs(x, their_mask, padding)
    inputs = [x, memory] if decodes else [x]
    assert_close(with_gradients(found, inputs), with_gradients(expected, inputs), rtol=1e-4, atol=1e-5)


def test_masks_broadcast_and_apply_on_top_of_causal():
    causal, x = TransformerStack(DIM, HEADS, 1, causal=True), torch.randn(2, TOKENS, DIM)
    plain, bias = TransformerStack(DIM, HEADS, 1), torch.randn(2, 1, TOKENS, TOKENS)
    plain.load_state_dict(causal.state_dict(), strict=False)
    flat = bias.masked_fill(FUTURE, -torch.inf).expand(-1, HEADS, -1, -1).flatten(0, 1)
    assert_close(causal(x, attn_mask=bias), plain(x, attn_mask=flat))
    assert_close(causal(x[0], attn_mask=bias[0]), plain(x, attn_mask=flat)[0])


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_shared_heads_are_repeated_heads(kv_heads):
    options = {"cross_attention": True, "causal": True, "positions": "rotary", "qk_norm": True}
    grouped = randomize(TransformerBlock(DIM, HEADS, kv_heads=kv_heads, **options))
    full, state = TransformerBlock(DIM, HEADS, **options), grouped.state_dict()
    for key, value in state.items():
        if "qkv" in key or "key_value" in key:
            queries, shared = value.split([len(value) - 8 * kv_heads, 8 * kv_heads])
            repeated = shared.unflatten(0, (-1, 4)).repeat_interleave(HEADS // kv_heads, 0).flatten(0, 1)
            state[key] = torch.cat([queries, repeated])
    full.load_state_dict(state)
    x, memory = torch.randn(2, TOKENS, DIM, requires_grad=True), torch.randn(2, 3, DIM)
    for padding in None, PADDING:
        assert_close(*(with_gradients(block(x, padding, memory=memory), x) for block in (grouped, full)))


def test_each_of_the_packed_matrices_has_its_own_deviation():
    query, key, value = TransformerBlock(256, 8, kv_heads=1, init_scale=0.5).attention.qkv.weight.split([256, 32, 32])
    expected = [(2 / 512) ** 0.5, (2 / 288) ** 0.5, 0.5 * (2 / 288) ** 0.5]
    assert [matrix.std().item() for matrix in (query, key, value)] == pytest.approx(expected, rel=0.03)


def decoder(ordering="pre", **options):
    options = {"causal": True, "cross_attention": True, "positions": "rotary", "kv_heads": 2, "qk_norm": True} | options
    stack = disturb(TransformerStack(DIM, HEADS, 4, ordering, activation="gelu", **options), 0.1)
    return stack, torch.randn(2, TOKENS, DIM), {"memory": torch.randn(2, 3, DIM), "memory_padding_mask": MEMORY_PADDING}


@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_cached_decoding_equals_the_whole_pass(ordering):
    stack, x, memory = decoder(ordering)
    expected = with_gradients(stack(x.requires_grad_(), PADDING, **memory), x)
    for sizes in [1] * 6, [2, 1, 0, 1, 2], [6]:
        cache, pieces = stack.new_cache(), []
        for tokens, padding in zip(x.split(sizes, 1), PADDING.split(sizes, 1), strict=True):
            pieces.append(stack(tokens, padding if padding.any() else None, cache=cache, **memory))
        assert cache[0].length == TOKENS
        assert_close(with_gradients(torch.cat(pieces, 1), x), expected, rtol=1e-4, atol=1e-4)


def test_left_padding_and_a_mask_in_the_place_of_causal():
    stack, x, memory = decoder(causal=False)
    padding, cache = PADDING.flip(1), stack.new_cache()
    first = stack(x[:, :4], padding[:, :4], FUTURE[:4, :4], cache=cache, **memory)
    rest = stack(x[:, 4:], attn_mask=FUTURE[4:], cache=cache, **memory)
    assert_close(torch.cat([first, rest], 1), stack(x, padding, FUTURE, **memory))


@pytest.mark.parametrize("is_inference", [False, True])
def test_the_memory_is_projected_once_and_again_when_it_is_another(is_inference):
    (stack, x, memory), projected = decoder(), []
    with torch.inference_mode(is_inference):
        memory["memory"] = memory["memory"].clone()
    stack.requires_grad_(not is_inference)
    expected, cache = stack(x, **memory), stack.new_cache()
    stack.blocks[0].cross_attention.key_value.register_forward_hook(lambda *_: projected.append(1))
    pieces = [stack(x[:, :2], cache=cache, **memory), stack(x[:, 2:3], cache=cache, memory=memory["memory"])]
    assert_close(torch.cat([*pieces, stack(x[:, 3:4], cache=cache)], 1), expected[:, :4])
    assert len(projected) == 1
    other = stack(x[:, 4:], cache=cache, **memory | {"memory": torch.randn(2, 3, DIM)})
    assert (other - expected[:, 4:]).abs().max() > 0.1


def test_a_cache_can_be_copied_and_survives_a_failed_call():
    stack, x, memory = decoder()
    stack.blocks[1] = stack.blocks[0]  # A block that runs twice has a part for each turn.
    expected = stack(x, **memory)[:, 3:]
    with torch.no_grad():
        stack(x[:, :3], cache=(cache := stack.new_cache()), **memory)
    with pytest.raises(ValueError, match="memory must have"):
        stack(x[:, 3:], cache=cache, memory=torch.ones(5, 3, DIM))
    for own in copy.deepcopy(cache), cache:
        assert_close(stack(x[:, 3:], cache=own, **memory), expected)


@pytest.mark.parametrize(
    "transform",
    [
        torch.fx.symbolic_trace,
        torch.autocast("cpu", torch.bfloat16),
        pytest.param(lambda stack: torch.compile(stack, fullgraph=True, backend="eager"), marks=pytest.mark.slow),
    ],
    ids=["fx", "autocast", "compile"],
)
@torch.no_grad()
def test_decoding_under_pytorchs_features(transform):
    stack, x, memory = decoder()
    del stack.blocks[1:]
    torch.compiler.reset()
    run, cache = transform(stack), stack.new_cache()
    pieces = [
        run(x[:, :4], PADDING[:, :4], cache=cache, **memory),
        run(x[:, 4:], PADDING[:, 4:], cache=cache, **memory),
    ]
    tolerance = 0.05 if isinstance(transform, torch.autocast) else 1e-5
    assert_close(torch.cat(pieces, 1), stack(x, PADDING, **memory), rtol=0, atol=tolerance)


def test_a_half_decoder_takes_a_float32_memory():
    stack, x, memory = decoder(dtype=torch.bfloat16, stream_dtype=torch.float32, backend="reference")
    assert torch.equal(stack(x, **memory), stack(x, **memory | {"memory": memory["memory"].bfloat16()}))


def test_a_users_own_attention_in_a_block_gets_only_the_padding():
    class Own(nn.Module):
        def forward(self, tokens, mask):
            return tokens.masked_fill(mask[..., None], 0)

    stack, x = TransformerStack(DIM, HEADS, 1, "rezero"), torch.randn(2, TOKENS, DIM)
    stack.blocks[0].attention = Own()
    assert torch.equal(stack(x, PADDING), x)
    traced = torch.fx.symbolic_trace(stack)
    assert torch.equal(traced(x, PADDING), x)
    with pytest.raises(TypeError, match="no argument 'attn_mask'"):
        traced(x, PADDING, FUTURE)


def call(options=None, **keywords):
    return TransformerStack(DIM, HEADS, 2, **{"causal": True} | (options or {}))(torch.ones(2, TOKENS, DIM), **keywords)


def fed(batch):
    TransformerStack(DIM, HEADS, 2, causal=True)(torch.ones(batch, 1, DIM), cache=(cache := NEW()))
    return cache


CROSS, MEMORY = {"cross_attention": True}, torch.ones(2, 3, DIM)
NEW = TransformerStack(DIM, HEADS, 2).new_cache


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: TransformerBlock(DIM, HEADS, kv_heads=3), "kv_heads must divide heads=4"),
        (lambda: TransformerBlock(DIM, HEADS, kv_heads=0), "kv_heads must be at least 1"),
        (lambda: call(attn_mask=FUTURE.long()), "attn_mask must be bool"),
        (lambda: call(attn_mask=FUTURE[:1]), r"\(6, 6\), got \(1, 6\)"),
        (lambda: call(attn_mask=FUTURE.expand(2, -1, -1)), r"batch \* heads = 8"),
        (lambda: call(padding_mask=MEMORY), "output as memory="),
        (lambda: call(memory=MEMORY), "cross_attention=True"),
        (lambda: call(options=CROSS), "needs memory="),
        (lambda: call(options=CROSS, memory=MEMORY[:1]), "memory must have the batch and width of x"),
        (lambda: call(options=CROSS, memory=MEMORY, memory_padding_mask=PADDING), "memory_padding_mask must be"),
        (lambda: call(cache={}), r"new_cache\(\)"),
        (lambda: call(cache=NEW()[:1]), "which has 2 blocks"),
        (lambda: call(cache=fed(3)), "Start another batch"),
        (lambda: call(cache=NEW(), options={"causal": False}), "causal=True, or pass an attn_mask"),
        (lambda: TransformerBlock(DIM, HEADS, causal=True)(MEMORY, cache=NEW()), r"takes cache\[i\]"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("copied", ["cache", "pickled cache", "memory"])
@torch.no_grad()
def test_the_memorys_padding_survives_a_copy(copied):
    decoder = TransformerStack(DIM, HEADS, 2, "pre", causal=True, cross_attention=True)
    x, memory, cache = torch.randn(2, TOKENS, DIM), torch.randn(2, 3, DIM), decoder.new_cache()
    expected = decoder(x, memory=memory, memory_padding_mask=MEMORY_PADDING)[:, 4:]
    decoder(x[:, :4], memory=memory, memory_padding_mask=MEMORY_PADDING, cache=cache)
    cache = {"cache": copy.deepcopy(cache), "pickled cache": pickle.loads(pickle.dumps(cache))}.get(copied, cache)
    assert_close(decoder(x[:, 4:], memory=memory.clone() if copied == "memory" else memory, cache=cache), expected)


@pytest.mark.parametrize("mode", ["grad", "inference", pytest.param("compiled", marks=pytest.mark.slow)])
def test_a_memory_that_is_changed_in_place_is_read_again(mode):
    block = TransformerStack(DIM, HEADS, 1, "pre", causal=True, cross_attention=True)
    call = compiled(block) if mode == "compiled" else block
    with torch.inference_mode(mode == "inference"):
        x, memory, cache = torch.randn(2, TOKENS, DIM), torch.randn(2, 3, DIM), block.new_cache()
        call(x[:, :4], memory=memory, cache=cache)
        assert_close(call(x[:, 4:], memory=memory.mul_(2), cache=cache), block(x, memory=memory)[:, 4:])


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="eager")


@pytest.mark.slow
@torch.no_grad()
def test_a_copied_cache_compiles_as_one_graph():
    stack, x, memory = decoder()
    stack(x[:, :3], cache=(cache := stack.new_cache()), **memory)
    found = compiled(stack)(x[:, 3:], cache=copy.deepcopy(cache), memory=memory["memory"])
    assert_close(found, stack(x, **memory)[:, 3:])


def test_a_padding_mask_may_be_reused_before_the_backward_pass(monkeypatch):
    monkeypatch.setattr(masks, "PIECE", 2)
    stack, x = TransformerStack(DIM, HEADS, 1, "pre", causal=True), torch.randn(2, TOKENS, DIM, requires_grad=True)
    expected, y = torch.autograd.grad(stack(x, PADDING).sin().sum(), x), stack(x, padding := PADDING.clone())
    padding.fill_(False)
    assert_close(torch.autograd.grad(y.sin().sum(), x), expected)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_call_does_not_add_its_tokens_twice(is_reentrant):
    stack, x = TransformerStack(DIM, HEADS, 1, causal=True), torch.randn(2, TOKENS, DIM, requires_grad=True)
    (cache,) = stack.new_cache()
    y = checkpoint(lambda tokens: stack.blocks[0](tokens, cache=cache), x, use_reentrant=is_reentrant)
    with pytest.raises(RuntimeError, match="cache twice"):
        y.sin().sum().backward()
    assert cache.length == TOKENS


@pytest.mark.parametrize("cached", [0, 1, 7])
@pytest.mark.parametrize("is_padded", [False, True])
def test_long_causal_attention_in_pieces_equals_that_under_one_mask(cached, is_padded, monkeypatch):
    stack = randomize(TransformerStack(DIM, HEADS, 2, "pre", causal=True, kv_heads=2, positions="rotary"))
    x, padding = torch.randn(2, 20, DIM, requires_grad=True), (torch.rand(2, 20) < 0.4) & is_padded
    padding[0, :5] = is_padded  # These tokens see nothing at all.
    tensors, future = [x, *stack.parameters()], torch.ones(20, 20, dtype=torch.bool).triu(1)
    expected = with_gradients(stack(x, padding, attn_mask=future)[:, cached:], tensors)
    monkeypatch.setattr(masks, "PIECE", 3)
    cache = stack.new_cache()
    if cached:
        stack(x[:, :cached], padding[:, :cached] if is_padded else None, cache=cache)
    found = stack(x[:, cached:], padding[:, cached:] if is_padded else None, cache=cache)
    assert_close(with_gradients(found, tensors), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", ["padded", "cached"])
def test_causal_attention_builds_and_keeps_nothing_quadratic(case):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    stack, tokens = TransformerStack(8, 2, 1, causal=True), 3000
    x, cache = torch.randn(1, tokens, 8), stack.new_cache()
    stack(x[:, :1], cache=cache)
    options = {"cache": cache} if case == "cached" else {"padding_mask": torch.arange(tokens)[None] > 2900}
    stack.register_forward_pre_hook(lambda _, args, kwargs: (args, options), with_kwargs=True)
    with Largest() as largest:
        stack(x).sin().sum().backward()
    assert largest.size < tokens**2 / 10
    assert saved_bytes(stack, x) < tokens**2 / 2

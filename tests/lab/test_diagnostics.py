import copy
import functools
import math

import pandas as pd
import pytest
import torch
from blocks.experiments.diagnostics import BlockMonitor, loss_rises, output_change
from helpers import DESIGNS, disturb, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

from blocks import TransformerStack


def measured(blocks, run, **options):
    with BlockMonitor(blocks, **options) as monitor:
        run()
    return pd.DataFrame(monitor.rows)


def assert_same_rows(found, expected):
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


def test_block_measurements_against_their_definitions():
    stack, x = TransformerStack(16, 2, 2, "pre"), torch.randn(3, 5, 16)
    with BlockMonitor(stack) as monitor:
        stack(x).sin().sum().backward()
    for block, row in zip(stack.blocks, monitor.rows, strict=True):
        y = block(x)
        assert row["variance"] == pytest.approx(y.var(-1, correction=0).mean().item(), rel=1e-5)
        assert row["median_variance"] == pytest.approx(sorted(y.var(-1, correction=0).flatten().tolist())[7], rel=1e-5)
        sizes = sorted(y.abs().flatten().tolist())
        assert row["peak_over_median"] == pytest.approx(sizes[-1] / sizes[119], rel=1e-5)
        angle = torch.cosine_similarity(x, y, -1).acos().mean().item()
        assert row["angular_distance"] == pytest.approx(angle / math.pi, rel=1e-5)
        assert row["grad_norm"] == pytest.approx(sum(p.grad.square().sum() for p in block.parameters()).item() ** 0.5)
        assert not block._forward_hooks and not block._forward_pre_hooks
        x = y
    assert output_change(torch.zeros(2), torch.tensor([1.0, 7.0])) == 5


class Foreign(nn.Module):
    """Takes its tokens by name, changes them in place, and packs them as it is told."""

    def __init__(self, pack):
        super().__init__()
        self.linear, self.pack = nn.Linear(16, 16), pack

    def forward(self, hidden_states, mask=None):
        hidden_states += self.linear(hidden_states.clone())
        return self.pack(hidden_states)


@pytest.mark.parametrize(
    "pack, unpack",
    [
        (lambda y: y, lambda y: y),
        (lambda y: (y, None), lambda y: y[0]),
        (lambda y: [y, None], lambda y: y[0]),
        (lambda y: {"tokens": y, "cache": None}, lambda y: y["tokens"]),
    ],
    ids=["tensor", "tuple", "list", "dict"],
)
def test_anybodys_blocks(pack, unpack):
    model, x = nn.ModuleList(Foreign(pack) for _ in range(3)), torch.randn(2, 5, 16)

    def run(blocks=model):
        h = x.clone()
        for block in blocks:
            h = unpack(block(mask=torch.ones(5), hidden_states=h))
        return h

    rows = measured(model, lambda: run().sum().backward())
    angle = torch.cosine_similarity(x, run(model[:1]), -1).acos().mean().item()
    assert rows.angular_distance[0] == pytest.approx(angle / math.pi, rel=1e-5)
    assert rows.grad_norm[2] == pytest.approx(nn.utils.get_total_norm(p.grad for p in model[2].parameters()).item())
    without = [run([other for other in model if other is not block]).std() - run().std() for block in model]
    assert loss_rises(model, model, lambda: run().std()) == pytest.approx([rise.item() for rise in without], abs=1e-6)


@pytest.mark.parametrize("ordering", ["pre", *DESIGNS])
@pytest.mark.parametrize("told", ["the monitor", "the stack"])
def test_padding_does_not_count(ordering, told):
    stack, x = disturb(TransformerStack(16, 2, 2, ordering, causal=True)), torch.randn(2, 5, 16)
    padded, mask = torch.cat([x, 100 * x], 1), (torch.arange(10) >= 5).expand(2, -1)
    if told == "the monitor":
        found = measured(stack, lambda: stack(padded), padding_mask=mask)
    else:
        found = measured(stack, lambda: stack(padded, mask))
    assert_same_rows(found, measured(stack, lambda: stack(x)))


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_pytorchs_encoder_in_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = measured(model.layers, lambda: model(x, src_key_padding_mask=mask), padding_mask=mask)
    with torch.no_grad():
        found = measured(model.layers, lambda: model(x, src_key_padding_mask=mask), padding_mask=mask)
    assert_same_rows(found, expected)
    assert all(loss_rises(model, model.layers, lambda: model(x, src_key_padding_mask=mask)[0, 0, 0]))


@pytest.mark.parametrize("between", [None, True, False], ids=["accumulated", "set to none", "zeroed"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_the_gradient_is_that_of_the_last_pass(between, reentrant):
    stack, x = TransformerStack(16, 2, 2, "pre"), torch.randn(3, 5, 16, requires_grad=True)

    def step(x):
        for block in stack.blocks:
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        if between is not None:
            stack.zero_grad(set_to_none=between)
        x.sin().sum().backward()

    expected = measured(stack, lambda: step(x))
    assert expected.grad_norm[0] == pytest.approx(nn.utils.get_total_norm(p.grad for p in stack.blocks[0].parameters()))
    assert_same_rows(measured(stack, lambda: step(x)), expected)
    assert_same_rows(measured(stack, lambda: (step(3 * x), step(x))), expected)
    assert measured(stack, lambda: stack(x)).grad_norm.isna().all()
    assert measured(stack, lambda: (step(x), stack(x))).grad_norm.isna().all()


def test_a_block_that_is_used_twice_has_two_rows():
    block, x = TransformerStack(16, 2, 1, "pre").blocks[0], torch.randn(3, 5, 16)
    tied, untied = nn.Sequential(block, block), nn.Sequential(block, copy.deepcopy(block))
    assert_same_rows(measured(tied, lambda: tied(x)), measured(untied, lambda: untied(x)))
    tied.insert(1, nn.Tanh())
    without = [nn.Sequential(*tied[:i], *tied[i + 1 :])(x).max().item() - tied(x).max().item() for i in range(3)]
    assert loss_rises(tied, tied, lambda: tied(x).max()) == pytest.approx(without, abs=1e-5)


@pytest.mark.parametrize("reentrant", [True, False])
def test_two_passes_into_one_loss_have_one_gradient(reentrant):
    block, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    rows = measured([block], lambda: sum(checkpoint(block, x, use_reentrant=reentrant) for _ in "ab").sum().backward())
    assert rows.grad_norm[0] == pytest.approx(nn.utils.get_total_norm([block.weight.grad, block.bias.grad]).item())


def test_the_models_own_hooks_see_a_skip():
    block, x, seen = nn.Linear(4, 4), torch.randn(3, 4), []
    block.register_forward_hook(lambda _, args, y: seen.append(y))
    rises = loss_rises(block, [block], lambda: (block(x), seen[-1].sum())[1])
    assert rises == pytest.approx([(x.sum() - block(x).sum()).item()], abs=1e-5)


def test_a_whole_stack_as_a_block():
    stack, x = TransformerStack(16, 2, 1, "mhc"), torch.randn(3, 5, 16)
    assert measured([stack], lambda: stack(x)).variance[0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("ordering", ["post", "pre", "hc", "mhc", "attnres"])
def test_skipping_a_block_is_leaving_it_out(ordering):
    """As they start, these designs are pre-LN, whose blocks can simply be taken out."""
    stack = seeded(TransformerStack, 16, 2, 3, ordering, dropout=0.5)
    plain = seeded(TransformerStack, 16, 2, 3, "post" if ordering == "post" else "pre")
    x, upstream = torch.randn(2, 3, 5, 16)
    models = [nn.Sequential(*plain.blocks[:i], *plain.blocks[i + 1 :], plain.final_norm) for i in range(3)]
    expected = [((model(x) - plain(x)) * upstream).mean().item() for model in models]
    assert loss_rises(stack, stack, lambda: (stack(x) * upstream).mean()) == pytest.approx(expected, abs=1e-4)
    assert stack.training and not any(module._forward_pre_hooks for module in stack.modules())


def test_what_cannot_be_measured_is_nan():
    model, x = nn.ModuleList([nn.Linear(4, 8), nn.Linear(8, 8)]), torch.randn(3, 4)
    rows = measured(model, lambda: model[0](x))
    assert rows.variance.isna().tolist() == [False, True]
    assert rows.angular_distance.isna().all()
    assert all(map(math.isnan, loss_rises(model, model, lambda: model[0](x).sum())))


def test_mistakes_are_named():
    stack, x = TransformerStack(16, 2, 2), torch.randn(3, 5, 16)
    with pytest.raises(TypeError, match="sequence of blocks, such as model.transformer.h, got Linear"):
        BlockMonitor(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="attention_mask == 0"):
        BlockMonitor(stack, padding_mask=torch.ones(3, 5))
    with pytest.raises(ValueError, match=r"leading axes of a block's output, \(3, 5, 16\), got \(5, 3\)"):
        measured(stack, lambda: stack(x), padding_mask=torch.zeros(5, 3, dtype=torch.bool))
    assert not stack.blocks[0]._forward_hooks


def test_a_group_of_blocks_is_skipped_at_once():
    stack, (x, upstream) = TransformerStack(16, 2, 4, "pre"), torch.randn(2, 3, 5, 16)

    def without(group):
        return nn.Sequential(*(block for k, block in enumerate(stack.blocks) if k not in group), stack.final_norm)

    groups = [[2], [0, 3], range(4), []]
    expected = [((without(group)(x) - stack(x)) * upstream).mean().item() for group in groups]
    assert loss_rises(stack, stack, lambda: (stack(x) * upstream).mean(), groups) == pytest.approx(expected, abs=1e-5)
    for groups, message in (
        ([[4]], "numbered from 0 to 3"),
        ([[-1]], "numbered from 0 to 3"),
        ([1, 2], "lists of block"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            loss_rises(stack, stack, lambda: stack(x).sum(), groups)


class Fused(nn.Module):
    """Its stream is the sum of a branch and a residual, as `add_norm` invites."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x, residual=None):
        residual = x if residual is None else x + residual
        return 0.01 * self.linear(residual), residual


class TextFirst(Fused):
    """It takes (image, text) and returns (text, image), as Flux's blocks do."""

    def forward(self, image, text):
        return text.sin(), image + 0.01 * self.linear(image)


@pytest.mark.parametrize("text_tokens", [5, 3])
@pytest.mark.parametrize("kind, stream", [(Fused, {"x": 0, "residual": 1}), (TextFirst, {"image": 1})])
def test_a_stream_that_is_not_the_first_result_is_refused_until_it_is_named(kind, stream, text_tokens):
    model, x, text = nn.ModuleList(kind() for _ in range(3)), torch.randn(2, 5, 16), torch.randn(2, text_tokens, 16)

    def run(blocks=model):
        """The stream after these blocks."""
        first, second = (x, None) if kind is Fused else (x, text)
        for block in blocks:
            first, second = block(first, second) if kind is Fused else block(first, second)[::-1]
        return first + second if kind is Fused and second is not None else first

    for measure in measured, functools.partial(loss_rises, model):
        with pytest.raises(ValueError, match="could be the stream. Name the stream .* stream={'x': 0"):
            measure(model[:1], lambda: run().sum())
    rows = measured(model, run, stream=stream)
    for number in range(3):
        before, after = run(model[:number]).double(), run(model[: number + 1]).double()
        angle = torch.cosine_similarity(before, after, -1).acos().mean().item() / math.pi
        assert rows.angular_distance[number] == pytest.approx(angle, rel=1e-3)
        assert rows.variance[number] == pytest.approx(after.var(-1, correction=0).mean().item(), rel=1e-4)
    expected = [(run([own for own in model if own is not block]) - run()).sum().item() for block in model]
    assert loss_rises(model, model, lambda: run().sum(), stream=stream) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "stream, message",
    [
        ({"h": 0}, "Fused takes x, residual"),
        ({"x": 2}, "no tensor there"),
        (1, "must be a dict"),
        ({"residual": 1}, "without"),
    ],
)
def test_a_wrongly_named_stream_is_refused(stream, message):
    block = Fused()
    with pytest.raises((ValueError, TypeError), match=message):
        measured([block], lambda: block(torch.ones(2, 16)), stream=stream)

"""What the world outside a rewired block sees of it: the model's own code, state dicts and exporters."""

import pytest
import torch
from conversion.own_models import GPT
from conversion.test_rewire import IDS, results, rewired
from helpers import DESIGNS, disturb, sampled
from torch.testing import assert_close

import blocks

SAME_AT_FIRST = ["hc", "mhc", "ihc", "attnres"]


class Reading(GPT):
    """Its head reads every block's output, and only the blocks in `running` run."""

    running = range(4)

    def forward(self, ids):
        states = [self.transformer.wte(ids)]
        for number in self.running:
            states.append(self.transformer.h[number](states[-1]))
        assert {state.shape for state in states} == {states[0].shape}
        return self.lm_head(self.transformer.ln_f(torch.stack(states).mean(0)) + states[1][:, :1] * 2)


@pytest.mark.parametrize("ordering", ["pre", *SAME_AT_FIRST])
def test_the_models_code_reads_tokens(ordering):
    plain = Reading()
    model = rewired(plain, ordering)
    assert_close(model(IDS), plain(IDS), rtol=0.02, atol=0.02)
    assert_close(results(model)[1], results(plain)[1], rtol=0.05, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("design", sampled(["mhc", "attnres"], "attnres"))
def test_it_reads_them_when_compiled_whole_or_by_block(design, short_sinkhorn, monkeypatch):
    monkeypatch.setattr(Reading, "running", range(2))
    model = disturb(rewired(Reading(depth=2), design), 0.1)
    expected = results(model)
    torch.compiler.reset()
    assert_close(
        results(model, torch.compile(model, backend="aot_eager", fullgraph=True)), expected, rtol=1e-4, atol=1e-4
    )
    for block in model.transformer.h:
        block.compile(backend="aot_eager")
    assert_close(results(model), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("design", SAME_AT_FIRST)
def test_any_way_of_skipping_a_block_gives_tokens_or_an_error(design):
    plain = Reading()
    model = rewired(plain, design)
    model.running = plain.running = range(2)
    assert_close(model(IDS), plain(IDS), rtol=0.02, atol=0.02)
    model.running = range(1, 4)
    with pytest.raises(RuntimeError, match="has skipped the stack's first block"):
        model(IDS)
    model.running = [0, 0]
    with pytest.raises(RuntimeError, match="another block ran before it"):
        model(IDS)


def test_a_change_to_a_state_that_the_example_did_not_show_raises():
    model = rewired(GPT(), "mhc")
    for change in torch.tanh, lambda x: x.add_(1):
        model.between = change
        with pytest.raises(RuntimeError, match="has changed that output"):
            model(IDS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change", [lambda y: y[0][:, :8].zero_(), lambda y: y.data.add_(1), lambda y: torch.add(y, 1, out=y)]
)
def test_a_change_through_a_view_raises_and_one_to_a_copy_does_not(change, mode):
    model, copies = rewired(GPT(), "mhc"), []
    expected, block = model(IDS), model.transformer.h[0]

    def on_a_copy(_, __, y):
        copies.extend([y + 0, y.clone(), y + 0])
        change(copies[0]), change(copies[1])

    with mode(), block.register_forward_hook(on_a_copy):
        assert_close(model(IDS), expected)
        assert torch.equal(copies[1].clone(), copies[0])
        assert not torch.equal(copies[1], copies[2])
    block.register_forward_hook(lambda _, __, y: (change(y), y)[1])
    with mode(), pytest.raises(RuntimeError, match="cannot be changed in place"):
        model(IDS)


def test_hooks_that_change_a_norms_call_act_once():
    plain = GPT()
    model = rewired(plain, "pre")
    for own in plain, model:
        own.transformer.h[1].ln_1.register_forward_hook(lambda _, __, y: y + 1)
        own.transformer.h[1].ln_2.register_forward_pre_hook(lambda _, args: args[0].sin())
    assert torch.equal(model(IDS), plain(IDS))


def test_a_design_without_its_last_block_raises():
    model = rewired(GPT(), "mhc")
    del model.transformer.h[-1]
    with pytest.raises(RuntimeError, match="Remove blocks before you rewire"):
        model(IDS)


@pytest.mark.parametrize("ordering", ["pre", "post"])
def test_blocks_can_be_removed_after_rewiring_as_before(ordering):
    plain = GPT()
    model = rewired(plain, ordering)
    for own in plain, model:
        del own.transformer.h[::3]
    assert torch.equal(model(IDS), rewired(plain, ordering)(IDS))


def test_weights_load_only_into_their_own_wiring():
    model = disturb(rewired(GPT(), "post"), 0.1)
    state = dict(model.state_dict())  # Only the tensors, as safetensors keeps them.
    with pytest.raises(RuntimeError, match="rewiring.wiring"):
        GPT().load_state_dict(state)
    for other in "pre", "scaled_pre", "deepnorm":
        with pytest.raises(RuntimeError, match=f"was saved from .*post.*, but is .*{other}"):
            rewired(GPT(), other).load_state_dict(state)
    twin = rewired(GPT(), blocks.Ordering(norm_out=True, final_norm=False))
    twin.load_state_dict(state)
    assert torch.equal(twin(IDS), model(IDS))


def test_a_plain_models_weights_leave_the_wiring_as_it_is():
    plain = GPT(lambda block, x: x + block.ln_2(block.attn(block.ln_1(x))))
    model = disturb(rewired(plain, "pre"))
    model.load_state_dict(plain.state_dict(), strict=False)
    assert torch.equal(model(IDS), rewired(plain, "pre")(IDS))


def test_an_average_of_weights_keeps_the_wiring():
    model = rewired(GPT(), "post")
    averaged = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(disturb(model, 0.1))
    with pytest.raises(RuntimeError, match="was saved from"):
        rewired(GPT(), "pre").load_state_dict(averaged.module.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("ordering", sampled(["post", "sandwich", "rezero", *DESIGNS], "ihc"))
def test_export_and_onnx(ordering, tmp_path, short_sinkhorn):
    import onnxruntime

    model = disturb(rewired(GPT(depth=2), ordering), 0.1)
    shapes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")},)
    program, other = torch.export.export(model, (IDS,), dynamic_shapes=shapes), IDS.repeat(2, 1)[:3, :4]
    assert_close(program.module()(other), model(other))
    torch.onnx.export(model, (IDS,), tmp_path / "model.onnx", dynamic_shapes=shapes, verbose=False)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"ids": other.numpy()})
    assert_close(torch.from_numpy(found), model(other), rtol=1e-4, atol=1e-4)

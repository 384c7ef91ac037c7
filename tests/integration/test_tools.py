"""Each row of the table of other tools in docs/norms.md: what goes wrong, and the remedy."""

import copy
import itertools

import pytest
import torch
from helpers import DESIGNS, disturb, kernel_calls, needs_torchscript, randomize
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
UNSET = 12345


def converted():
    return blocks.convert(randomize(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8))))


@needs_torchscript
def test_torchscript():
    model, x = converted(), torch.randn(3, 8)
    with pytest.raises((RuntimeError, torch.jit.frontend.NotSupportedError)):
        torch.jit.script(model)
    expected = model(x)
    assert_close(torch.jit.script(blocks.revert(model))(x), expected)
    stack = blocks.TransformerStack(8, 2, 1)
    assert_close(torch.jit.trace(stack, torch.randn(1, 3, 8))(x[None]), stack(x[None]))


def test_eager_quantization():
    from torch.ao import quantization

    def quantized_norm(model):
        model.qconfig = quantization.default_qconfig
        prepared = quantization.prepare(model.eval())
        prepared(torch.randn(3, 8))
        return isinstance(quantization.convert(prepared)[1], torch.ao.nn.quantized.LayerNorm)

    assert not quantized_norm(converted())
    assert quantized_norm(blocks.revert(converted()))


@pytest.mark.parametrize("ordering", ["post", "mhc"])
def test_dynamic_quantization(ordering):
    stack, x = blocks.TransformerStack(16, 2, 2, ordering), torch.randn(2, 5, 16)
    quantized = torch.ao.quantization.quantize_dynamic(stack, {nn.Linear})
    assert sum(isinstance(module, torch.ao.nn.quantized.dynamic.Linear) for module in quantized.modules()) == 8
    assert 0 < (quantized(x) - stack(x)).abs().mean() < 0.05


def test_a_copys_linear_maps_reset_themselves_and_not_the_originals():
    stack = blocks.TransformerStack(64, 2, 8, "deepnorm")
    original = stack.blocks[0].feed_forward.output
    before, twin = original.weight.clone(), copy.deepcopy(original).double()
    twin.reset_parameters()
    assert torch.equal(original.weight, before)
    assert not torch.equal(twin.weight.float(), before)
    assert twin.weight.std().item() == pytest.approx(before.std().item(), rel=0.03)
    prune.identity(twin, "weight").bias.detach().fill_(1)
    twin.reset_parameters()
    assert not twin.bias.any()


@pytest.mark.slow
def test_a_flop_counter():
    from ptflops import get_model_complexity_info

    def count(model):
        return get_model_complexity_info(model, (3, 8), print_per_layer_stat=False, as_strings=False)[0]

    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    before = count(model)
    assert count(blocks.convert(model)) < before
    assert count(blocks.revert(model)) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "ordering, norm, mode",
    [*itertools.product(["post", "pre"], ["layer"], ["hooks", "ew"]), ("post", "rms1p", "hooks")],
)
def test_opacus(ordering, norm, mode):
    from opacus.grad_sample import wrap_model

    stack = randomize(blocks.TransformerStack(8, 2, 2, ordering, norm))
    x, upstream = torch.randn(2, 3, 5, 8)
    if (ordering, norm) == ("post", "layer") or mode == "ew":
        with pytest.raises((TypeError, RuntimeError)):
            wrap_model(copy.deepcopy(stack), mode, batch_first=True, loss_reduction="sum")(x).backward(upstream)
    private = wrap_model(blocks.revert(copy.deepcopy(stack)), mode, batch_first=True, loss_reduction="sum")
    private(x).backward(upstream)
    for sample in range(3):
        expected = torch.autograd.grad(stack(x[sample]), list(stack.parameters()), upstream[sample])
        assert_close([parameter.grad_sample[sample] for parameter in private.parameters()], list(expected))


@pytest.mark.slow
@pytest.mark.parametrize("ordering", ["post", "rezero", *DESIGNS])
def test_from_pretrained_with_modules_of_ours_added(ordering, tmp_path, monkeypatch):
    import transformers

    class Extended(transformers.BertForMaskedLM):
        def __init__(self, config):
            super().__init__(config)
            self.add_norm, self.stack = blocks.PostNormResidual(8), blocks.TransformerStack(8, 2, 1, ordering)

    config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    stored = disturb(transformers.BertModel(config))
    stored.save_pretrained(tmp_path)
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, UNSET, **options))
    model = Extended.from_pretrained(tmp_path)
    assert_close(model.add_norm.state_dict(), blocks.PostNormResidual(8).state_dict())
    assert not any((parameter == UNSET).any() for parameter in model.parameters())
    assert_close(model.bert.embeddings.state_dict(), stored.embeddings.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("ordering", ["rezero", *DESIGNS])
def test_accelerate_offloads_a_stack(ordering, place, tmp_path):
    from accelerate import cpu_offload, dispatch_model

    stack, x = disturb(blocks.TransformerStack(8, 2, 2, ordering)), torch.randn(2, 3, 8)
    expected, places = stack(x), {"blocks.0": "cpu", "blocks.1": "disk", "final_norm": "disk"}
    stack = cpu_offload(stack, "cpu") if place == "cpu" else dispatch_model(stack, places, offload_dir=tmp_path)
    assert all(parameter.is_meta for parameter in stack.blocks[1].parameters())
    assert_close(stack(x), expected)


@pytest.mark.slow
def test_the_trainers_weight_decay(tmp_path):
    import transformers

    class Fair(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, parameter in model.named_parameters() if parameter.dim() > 1]

    def decayed_gains(kind, norm):
        stack = blocks.TransformerStack(8, 2, 1, "pre", norm)
        trainer = kind(stack, transformers.TrainingArguments(str(tmp_path), use_cpu=True, weight_decay=0.1))
        groups = [group for group in trainer.create_optimizer().param_groups if group["weight_decay"]]
        return sum(parameter.dim() == 1 for group in groups for parameter in group["params"])

    assert [decayed_gains(transformers.Trainer, norm) for norm in ("layer", "rms")] == [0, 2]
    assert [decayed_gains(Fair, norm) for norm in ("layer", "rms")] == [0, 0]


@pytest.mark.slow
def test_peft_and_activation_checkpointing_may_wrap_the_last_norm():
    import peft
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    stack, x = randomize(blocks.TransformerStack(8, 2, 2, "post")), torch.randn(2, 3, 8)
    config = peft.LoraConfig(r=2, target_modules=["qkv"], modules_to_save=["norm_out"])
    adapted, checkpointed = peft.get_peft_model(copy.deepcopy(stack), config), copy.deepcopy(stack)
    apply_activation_checkpointing(checkpointed)
    for model in stack, adapted, checkpointed:
        (y := model(x)).sin().sum().backward()
        assert_close(y, stack(x))
        gradients = [p.grad for name, p in model.named_parameters() if "norm_out" in name and p.requires_grad]
        assert_close(gradients, [p.grad for name, p in stack.named_parameters() if "norm_out" in name])


@pytest.mark.slow
@pytest.mark.parametrize("still_hooked", [True, False])
def test_convert_after_accelerates_offloading(still_hooked):
    from accelerate import cpu_offload
    from accelerate.hooks import remove_hook_from_submodules
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    plain, x = randomize(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), LlamaRMSNorm(8))), torch.randn(3, 8)
    model = cpu_offload(copy.deepcopy(plain), "cpu")
    if not still_hooked:
        remove_hook_from_submodules(model)
    blocks.convert(model)
    with kernel_calls() as calls:
        assert_close(model(x), plain(x))
    assert calls == ["forward"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("still_hooked", [True, False])
def test_revert_after_accelerates_offloading(still_hooked):
    from accelerate import cpu_offload
    from accelerate.hooks import remove_hook_from_submodules
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    plain, x = randomize(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), LlamaRMSNorm(8))), torch.randn(3, 8)
    model = cpu_offload(blocks.convert(copy.deepcopy(plain)), "cpu")
    if not still_hooked:
        remove_hook_from_submodules(model)
    assert torch.equal(blocks.revert(model)(x), plain(x))
    assert list(map(type, model)) == list(map(type, plain))


def test_revert_leaves_a_norm_whose_forward_is_held_by_a_closure(caplog):
    model, x = converted(), torch.randn(3, 8)
    expected, forward = model(x), model[1].forward
    model[1].forward = lambda x: forward(x)
    assert_close(blocks.revert(model)(x), expected)
    assert "left 1 LayerNorm alone (first: 1): its forward method has been replaced" in caplog.text

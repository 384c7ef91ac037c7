"""`convert` on the norms and models of transformers, built at random."""

import copy
import pickle

import pytest
import torch
from helpers import dtype_under_cuda_autocast, runs_on_the_kernel, with_gradients
from surveys.families import norm_classes
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "files, classes, left_alone", [("gemma*", 6, 0), pytest.param("*", 250, 5, marks=pytest.mark.rare)]
)
def test_nearly_every_class_runs_on_the_kernel_and_stays_what_it_was(files, classes, left_alone):
    every_norm = norm_classes(files)
    print(f"{len(every_norm)} norm classes build from a width.")
    x, left = torch.randn(2, 32, 32, requires_grad=True), []
    for original in every_norm:
        converted, name = blocks.convert(copy.deepcopy(original)), type(original).__name__
        assert isinstance(converted, type(original)), name
        if not runs_on_the_kernel(converted, x):
            left.append(name)
            continue
        found, expected = (with_gradients(norm(x), [x, *norm.parameters()]) for norm in (converted, original))
        assert_close(found, expected, rtol=1e-5, atol=2e-5, msg=lambda text, name=name: f"{name}: {text}")
        assert_close(pickle.loads(pickle.dumps(converted))(x), found[0], rtol=0, atol=0)
        for dtype in torch.bfloat16, torch.float32:
            dtypes = {dtype_under_cuda_autocast(norm, x.shape, dtype) for norm in (converted, original)}
            assert len(dtypes) == 1, name
    assert len(every_norm) == classes
    assert len(left) == left_alone, left


TEXT = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2, "num_experts_per_tok": 1}
QWEN |= {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "linear_num_key_heads": 2}
QWEN |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
TINY = {
    "Gemma3ForCausalLM": TEXT | {"head_dim": 8},
    "Qwen3NextForCausalLM": TEXT | QWEN | {"head_dim": 8},
    "CohereForCausalLM": TEXT,
    "ConvNextForImageClassification": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
}


@pytest.mark.parametrize("name", TINY)
def test_a_model_converts_trains_is_stored_and_reverts(name, tmp_path):
    import transformers

    kind = getattr(transformers, name)
    original = kind(kind.config_class(**TINY[name]))
    for parameter in original.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
    if "Image" in name:
        batch = {"pixel_values": torch.randn(2, 3, 16, 16), "labels": torch.tensor([0, 1])}
    else:
        batch = dict.fromkeys(["input_ids", "labels"], torch.randint(3, 32, (2, 6)))
    converted = blocks.convert(copy.deepcopy(original), backend="fused")
    pairs = zip(original.modules(), converted.modules(), strict=True)
    left = {type(old).__name__ for old, new in pairs if "Norm" in type(old).__name__ and type(old) is type(new)}
    assert left <= {"Qwen3NextRMSNormGated"}

    for model in original, converted:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
    assert_close(converted.state_dict(), original.state_dict())

    converted.save_pretrained(tmp_path)
    torch.save(converted, tmp_path / "whole.pt")
    loaded = torch.load(tmp_path / "whole.pt", weights_only=False)
    assert list(map(type, loaded.modules())) == list(map(type, converted.modules()))
    for model in loaded, kind.from_pretrained(tmp_path), blocks.revert(converted):
        assert_close(model(**batch).logits, original(**batch).logits)
    assert list(map(type, converted.modules())) == list(map(type, original.modules()))


@pytest.mark.parametrize(
    "name, options, gain",
    [
        ("T5EncoderModel", {"d_model": 8, "d_ff": 8, "num_layers": 1, "initializer_factor": 0.5}, 0.5),
        ("Gemma3ForCausalLM", TINY["Gemma3ForCausalLM"], 0.0),
    ],
)
def test_a_models_own_initialisation_still_finds_its_norms(name, options, gain):
    import transformers

    kind = getattr(transformers, name)
    with torch.device("meta"):
        model = blocks.convert(kind(kind.config_class(**options)))
    for module in model.to_empty(device="cpu").modules():
        model._init_weights(module)
    gains = torch.cat([parameter for key, parameter in model.named_parameters() if "norm" in key])
    assert_close(gains, torch.full_like(gains, gain))

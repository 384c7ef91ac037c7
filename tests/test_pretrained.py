"""Converts real networks. `python tests/test_pretrained.py` prints the figures of docs/modules.md."""

import copy
import functools

import pytest
import torch
from blocks.experiments.benchmark.timing import median_seconds

import blocks

NORMS = {"google-bert/bert-base-uncased": 25, "distilbert/distilgpt2": 13, "HuggingFaceTB/SmolLM2-135M-Instruct": 61}
TEXT = "Each token is normalized on its own, after the sublayer's output has been added to it. " * 10


def load(name):
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    return model, blocks.convert(copy.deepcopy(model)), tokens


def output_and_gradient(model, tokens):
    y = model(tokens).last_hidden_state
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    return y, torch.autograd.grad(y, list(model.parameters()), upstream, allow_unused=True)


def differences(before, after, tokens):
    """The largest difference in the output, and in any parameter's gradient, over the largest value."""
    (y, gradients), (new_y, new_gradients) = (output_and_gradient(model, tokens) for model in (before, after))
    pairs = [(old, new) for old, new in zip(gradients, new_gradients, strict=True) if old is not None]
    gradient = max((old - new).abs().max() for old, new in pairs) / max(old.abs().max() for old, _ in pairs)
    return ((y - new_y).abs().max() / y.abs().max()).item(), gradient.item()


@pytest.mark.pretrained
@pytest.mark.parametrize("name", NORMS)
def test_a_converted_model_computes_and_decays_the_same(name, tmp_path):
    import transformers

    before, after, tokens = load(name)
    assert sum(isinstance(module, (blocks.LayerNorm, blocks.RMSNorm)) for module in after.modules()) == NORMS[name]
    assert list(after.state_dict()) == list(before.state_dict())
    assert max(differences(before, after, tokens)) < 1e-4
    trainer = transformers.Trainer(before, transformers.TrainingArguments(str(tmp_path), use_cpu=True))
    decayed = trainer.get_decay_parameter_names(before)
    assert 0 < len(decayed) < len(list(before.parameters()))
    assert trainer.get_decay_parameter_names(after) == decayed


if __name__ == "__main__":
    for name in NORMS:
        *models, tokens = load(name)
        print(name, "output {:.1e}, gradients {:.1e}".format(*differences(*models, tokens)))
        for title, step in ("forward", torch.no_grad(lambda m, t: m(t))), ("forward+backward", output_and_gradient):
            calls = {
                key: functools.partial(step, m, tokens) for key, m in zip(("before", "after"), models, strict=True)
            }
            times = median_seconds(calls, 40, tokens.device, seconds_each=5)
            print(f"  {title}:", *(f"{key} {seconds * 1000:.0f} ms" for key, seconds in times.items()))

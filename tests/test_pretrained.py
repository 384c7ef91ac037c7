"""Converts real networks. `python tests/test_pretrained.py` prints the figures of docs/modules.md."""

import copy
import functools
import itertools

import pytest
import torch
from blocks.experiments.benchmark.model_costs import saved_bytes
from blocks.experiments.benchmark.timing import median_seconds
from blocks.experiments.diagnostics import BlockMonitor

import blocks

VISION = "facebook/dinov2-small"
NORMS = {"google-bert/bert-base-uncased": 25, "distilbert/distilgpt2": 13, "HuggingFaceTB/SmolLM2-135M-Instruct": 61}
NORMS[VISION] = 25
TEXT = "Each token is normalized on its own, after the sublayer's output has been added to it. " * 10


def load(name, dtype=torch.float32):
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
    if name == VISION:
        tokens = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(dtype)
    else:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    return model, blocks.convert(copy.deepcopy(model)), tokens


def output_and_gradient(model, tokens):
    y = model(tokens).last_hidden_state
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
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


@pytest.mark.pretrained
def test_the_median_shows_the_massive_activation_that_the_mean_hides():
    _, model, tokens = load("distilbert/distilgpt2")
    with BlockMonitor(model.h) as monitor:
        outputs = model(tokens, output_hidden_states=True).hidden_states
    variances, row = outputs[3][0].var(-1, correction=0), monitor.rows[2]
    assert row["variance"] == pytest.approx(variances.mean().item(), rel=1e-4)
    assert row["median_variance"] < 10 < 3000 < variances[0]
    assert row["peak_over_median"] > 1000


if __name__ == "__main__":
    for name, dtype in itertools.product(list(NORMS)[-2:], (torch.float32, torch.bfloat16)):
        *pair, tokens = load(name, dtype)
        models = dict(zip(("before", "after"), pair, strict=True))
        print(name, dtype, "output {:.1e}, gradients {:.1e}".format(*differences(*pair, tokens)))
        print("  kept:", *(f"{key} {saved_bytes(model, tokens) / 1e6:.0f} MB" for key, model in models.items()))
        for title, step in ("forward", torch.no_grad(lambda m, t: m(t))), ("forward+backward", output_and_gradient):
            calls = {key: functools.partial(step, model, tokens) for key, model in models.items()}
            times = median_seconds(calls, 40, tokens.device, seconds_each=15)
            print(f"  {title}:", *(f"{key} {seconds * 1000:.0f} ms" for key, seconds in times.items()))

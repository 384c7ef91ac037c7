"""Converts real networks."""

import pytest
import torch
from blocks.experiments.benchmark import converting
from blocks.experiments.benchmark.converting import VISION, differences, load
from blocks.experiments.diagnostics import BlockMonitor
from helpers import read_result, sampled

import blocks

pytestmark = pytest.mark.pretrained
NORMS = {VISION: 25, "google-bert/bert-base-uncased": 25, "distilbert/distilgpt2": 13}
NORMS["HuggingFaceTB/SmolLM2-135M-Instruct"] = 61


@pytest.mark.parametrize("name", sampled(NORMS, VISION))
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


@pytest.mark.rare
def test_the_median_shows_the_massive_activation_that_the_mean_hides():
    _, model, tokens = load("distilbert/distilgpt2")
    with BlockMonitor(model.h) as monitor:
        outputs = model(tokens, output_hidden_states=True).hidden_states
    variances, row = outputs[3][0].var(-1, correction=0), monitor.rows[2]
    assert row["variance"] == pytest.approx(variances.mean().item(), rel=1e-4)
    assert row["median_variance"] < 10 < 3000 < variances[0]
    assert row["peak_over_median"] > 1000


@pytest.mark.rare
def test_the_benchmark_of_converting(addnorm, monkeypatch):
    llama = converting.norm_classes("llama")
    monkeypatch.setattr(converting, "norm_classes", lambda: [*llama, torch.nn.GroupNorm(1, 32)])
    monkeypatch.setattr(converting, "CELLS", [(VISION, "float32")])
    output = addnorm("experiment=benchmark", "benchmark=converting", "benchmark.rounds=1", "out=table").succeeded()
    assert "convert takes 1 of the 2 norm classes" in output
    (row,) = read_result("table")["converting"]["models"]
    assert 0 < row["difference"] < 1e-4
    assert row["kept_bytes"]["after"] <= row["kept_bytes"]["before"]

"""`architecture=huggingface`."""

import pandas as pd
import pytest
import torch
from blocks.experiments.huggingface import build
from blocks.experiments.trained import load_model
from helpers import HERE, TINY, seeded

from blocks.norms import DynamicTanh

pytestmark = pytest.mark.slow
ONE_RUN = ["ordering=pre", "seed=0", "optim.lr=0.01", "optim.warmup_steps=0", "model.depth=2"]
FAMILY = ["architecture=huggingface", "architecture.family=qwen3"]


def test_a_family_is_compared_under_its_own_norm(addnorm):
    options = ["ordering=pre,mhc", "+architecture.num_key_value_heads=1", "model.ff_dim=24"]
    addnorm(*HERE, *FAMILY, *options, "trainer.keep_checkpoints=true").succeeded()
    runs, summary = pd.read_csv("sweep/runs.csv").set_index("variant"), pd.read_csv("sweep/summary.csv")
    assert list(runs.index) == ["mhc", "pre"]
    assert set(summary.baseline) == {"pre"}
    assert set(runs.setting) == {"depth=2, warmup_steps=0, architecture=huggingface"}
    assert runs.initial_loss.mhc == pytest.approx(runs.initial_loss.pre, abs=1e-3)
    assert pd.read_csv(f"sweep/{runs.run.mhc}/diagnostics.csv").dropna(subset="loss_rise").block.tolist() == [0, 1]
    model = load_model(f"sweep/{runs.run.mhc}")[0].model
    assert type(model).__name__ == "Qwen3ForCausalLM"
    assert model.model.layers[1].self_attn.k_proj.weight.shape == (4, 16)
    assert model.model.layers[1].mlp.up_proj.weight.shape == (24, 16)


def test_a_chosen_norm_reaches_the_family(addnorm):
    addnorm(*HERE, *FAMILY, "ordering=pre", "norm=own,layer,dyt", "trainer.keep_checkpoints=true").succeeded()
    runs = pd.read_csv("sweep/runs.csv").set_index("variant")
    assert set(runs.index) == {"pre", "pre/layer", "pre/dyt"}
    assert runs.val_loss.nunique() == 3
    model = load_model(f"sweep/{runs.run['pre/dyt']}")[0]
    assert sum(isinstance(module, DynamicTanh) for module in model.modules()) == 5


def test_an_experiments_usual_norms_are_for_our_model_only(addnorm):
    addnorm("experiment=ablation", *HERE[1:], "architecture=huggingface,transformer", *ONE_RUN).succeeded()
    assert sorted(pd.read_csv("sweep/runs.csv").variant) == ["pre", "pre/layer", "pre/rms"]


def test_beside_our_own_model_each_has_its_baseline_and_only_ours_an_init(addnorm):
    addnorm(*HERE, "architecture=huggingface,transformer", "ordering=pre,post").succeeded()
    summary = pd.read_csv("sweep/summary.csv")
    found = {(row.architecture, row.baseline, "init=" in row.setting) for row in summary.itertuples()}
    assert found == {("huggingface", "pre", False), ("transformer", "pre/layer", True)}
    assert (summary.variant == summary.baseline).sum() == 2


def test_a_new_model_gets_deepnorms_initial_scale_and_no_dropout():
    sizes = {"vocabulary_size": 20, "context": 8, "dim": 16, "depth": 2, "norm": "", "heads": 2, "ff_dim": None}
    deep, post = (seeded(build, ordering=own, family="llama", **sizes).state_dict() for own in ("deepnorm", "post"))
    scaled = {key.split(".")[-2] for key in post if "wiring" not in key and not torch.equal(deep[key], post[key])}
    assert scaled == {"v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert all(torch.equal(deep[key], post[key] / 2) for key in post if key.split(".")[-2] in scaled)
    gpt2, ids = build(ordering="post", family="gpt2", **sizes).train(), torch.arange(8)[None]
    assert torch.equal(gpt2(ids), gpt2(ids))


@pytest.mark.parametrize(
    "options, message",
    [
        (["architecture.family=lama"], "is no model_type of transformers"),
        (["+architecture.num_kv_heads=1"], "Qwen3Config has no key num_kv_heads"),
        (["ordering=parallel"], "cannot be made parallel"),
        (["architecture.family=gpt2", "ordering=deepnorm"], "scaled_weights"),
        (["architecture.family=bert"], "can see later tokens"),
    ],
)
def test_a_mistake_stops_it_before_any_run(addnorm, tmp_path, options, message):
    assert message in addnorm("experiment=train", *TINY, *FAMILY, *options, "out=run").refused()
    assert not list(tmp_path.rglob("config.yaml"))

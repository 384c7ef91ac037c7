"""`report.across` and `compare.tune`, with a formula in the place of training."""

import math
import shlex

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.command import job
from helpers import HERE, ROOT, learned

COMPARE = ["experiment=compare", "hydra/launcher=basic", "optim.lr=0.01", "norm=rms", "compare.seeds=3", "out=lab"]
COMPARE += ["ordering=pre,mhc"]


@pytest.fixture
def trained(monkeypatch):
    """Depth and Muon help. `pre` likes small embeddings, and `mhc` large ones and two streams."""
    log = []

    def formula(settings, folder, known, alone):
        model, is_mhc = settings.model, settings.ordering.name == "mhc"
        log.append(settings)
        loss = 1.7 - 0.05 * is_mhc + 0.1 * math.log2(4 / model.depth) - 0.3 * (settings.optim.name == "muon")
        loss += 0.2 * ((model.embed_std < 1) == is_mhc) + 0.1 * (settings.ordering.arguments.get("streams") == 3)
        loss += 0.08 * math.log2(settings.optim.lr / 0.01) ** 2
        loss += np.random.default_rng(int(folder.name[-8:], 16)).normal(0, 0.001)
        return learned(loss, model.parameters or 1000 * model.depth * (2 if is_mhc else 1))

    monkeypatch.setattr(job, "_train", formula)
    return log


def summary(out="lab"):
    return pd.read_csv(f"{out}/summary.csv").set_index("variant")


def test_a_compared_key_and_a_report_with_other_roles(addnorm, trained):
    output = addnorm(*COMPARE, "model.depth=8,2", "report.across=model.depth").succeeded()
    expected = {"pre/rms[depth=8]": math.nan, "pre/rms[depth=2]": 0.2, "mhc/rms[depth=8]": -0.25}
    assert summary().difference.to_dict() == pytest.approx(
        expected | {"mhc/rms[depth=2]": -0.05}, abs=0.005, nan_ok=True
    )
    assert list(summary()["model.depth"]) == [8, 2, 8, 2]
    (sentence,) = [line for line in output.splitlines() if "pre/rms[depth=2] is worse than pre/rms[depth=8]" in line]
    assert sentence.endswith("), with 2,000 parameters against 8,000.")
    assert "with 16,000 parameters against 8,000. The baseline" in output
    assert "the baseline with one block 2.10" in output

    trained.clear()
    addnorm("experiment=report", "out=lab", "report.across=[]").succeeded()
    assert (summary().setting.nunique(), set(summary().baseline)) == (2, {"pre/rms"})
    addnorm("experiment=report", "out=lab", "report.baseline=mhc/rms[depth=2]").succeeded()
    assert set(summary().baseline) == {"mhc/rms[depth=2]"}
    addnorm("experiment=report", "out=lab", "report.baseline=mhc").succeeded()
    assert set(summary().baseline) == {"mhc/rms[depth=8]"}
    assert not trained


@pytest.mark.rare
def test_keys_are_compared_after_the_sweep(addnorm, trained):
    addnorm(*COMPARE, "ordering=pre", "optim.name=muon,adamw", "model.depth=4,2").succeeded()
    assert summary().setting.nunique() == 4
    addnorm("experiment=report", "out=lab", "report.across=optim.name").succeeded()
    assert list(summary().loc["pre/rms[optim=adamw]"].difference) == pytest.approx([0.3, 0.3], abs=0.005)
    addnorm("experiment=report", "out=lab", "report.across=[optim.name,model.depth]").succeeded()
    assert summary().difference["pre/rms[optim=adamw,depth=2]"] == pytest.approx(0.4, abs=0.005)
    assert pd.read_csv("lab/yardsticks.csv").loss.iloc[-1] == pytest.approx(1.8, abs=0.005)  # Muon's one block.


@pytest.mark.slow
def test_an_older_sweep_compares_with_the_lowest_value(addnorm, lab):
    addnorm(*HERE, "seed=0,1", "model.depth=3,1", "out=old").succeeded()
    (lab / "old/sweep.json").unlink()
    addnorm("experiment=report", "out=old", "report.across=model.depth").succeeded()
    assert set(summary("old").baseline) == {"post/layer[depth=1]"}


@pytest.mark.slow
def test_architectures_are_compared_and_confirmed(addnorm, trained):
    options = ["architecture=llama,transformer", "report.across=architecture", "seed=0,1", "ordering=pre"]
    output = addnorm("-cd", ROOT / "docs/llama", *HERE, *options).succeeded()
    baseline, other = "pre/layer[architecture=llama]", "pre/layer[architecture=transformer]"
    assert summary("sweep").baseline.to_dict() == {baseline: baseline, other: baseline}
    for command in [line for line in output.splitlines() if line.startswith("  addnorm")]:
        addnorm(*shlex.split(command)[1:], "hydra/launcher=basic").succeeded()
    assert summary("sweep/confirm").baseline.to_dict() == {baseline: baseline, other: baseline}


def test_a_tuned_key_is_chosen_for_each_variant(addnorm, trained):
    command = [*COMPARE, "model.embed_std=0.02,1", "compare.tune=model.embed_std"]
    output = addnorm(*command).succeeded()
    assert "The pilot chose embed_std=1.0 for mhc/rms; embed_std=0.02 for pre/rms." in output
    assert summary().difference["mhc/rms"] == pytest.approx(-0.05, abs=0.005)
    assert summary().choice.to_dict() == {"mhc/rms": "embed_std=1.0", "pre/rms": "embed_std=0.02"}
    assert summary().sensitivity.tolist() == pytest.approx([0.16 / 3] * 2, abs=0.005)  # Of the chosen value alone.
    tests = pd.read_csv("lab/runs.csv").query("stage == 'test'")
    assert sorted(zip(tests.ordering, tests["model.embed_std"], strict=True)) == [("mhc", 1)] * 3 + [("pre", 0.02)] * 3
    assert "the baseline with one block 1.90" in output and "unfinished" not in output

    trained.clear()
    addnorm(*command).succeeded()
    assert not trained


@pytest.mark.slow
def test_later_commands_cannot_undo_a_tuning(addnorm, trained):
    tuned = [*COMPARE, "compare.tune=model.embed_std"]
    addnorm(*COMPARE).succeeded()  # Its runs become candidates.
    addnorm(*tuned, "model.embed_std=0.02,1").succeeded()
    for later in [*tuned, "model.embed_std=2,4"], [*tuned, "model.embed_std=1,2"], [*COMPARE, "ordering=mhc"]:
        assert "chooses among embed_std=" in addnorm(*later).refused()
    assert "the pilot tuned it" in addnorm("experiment=report", "out=lab", "report.across=model.embed_std").refused()
    assert "different values" not in addnorm(*tuned, "model.embed_std=0.02,1,0.5").succeeded()
    assert summary().difference["mhc/rms"] == pytest.approx(-0.05, abs=0.005)
    assert list(summary().runs) == [3, 3]
    output = addnorm(*tuned, "ordering=post", "model.embed_std=2,4").succeeded()
    assert "with all the values: model.embed_std=0.02,0.5,1.0,2.0,4.0" in output


@pytest.mark.slow
def test_a_baseline_stays_in_its_confirmation_and_when_values_are_added(addnorm, trained):
    options = ["ordering=mhc", "ordering.streams=2,3", "seed=0,1", "report.across=model.depth"]
    baseline = "mhc/layer[streams=3,depth=4]"
    output = addnorm(*HERE, *options, "model.depth=2,4", f"report.baseline={baseline}").succeeded()
    for command in [line for line in output.splitlines() if line.startswith("  addnorm")]:
        addnorm(*shlex.split(command)[1:], "hydra/launcher=basic").succeeded()
    assert set(summary("sweep/confirm").baseline) == {baseline}
    addnorm("experiment=report", "out=sweep", "report.across=[]").succeeded()
    assert set(summary("sweep").baseline) == {"mhc/layer[streams=3]"}
    for depths in "3,12", "2,24":
        addnorm(*HERE, "seed=0,1", "report.across=model.depth", f"model.depth={depths}", "out=more").succeeded()
    assert set(summary("more").baseline) == {"post/layer[depth=3]"}


@pytest.mark.rare
def test_a_budget_that_one_block_cannot_meet_loses_only_the_yardstick(addnorm, trained):
    options = ["architecture=llama", "ordering=pre", "model.depth=2", "model.parameters=31000"]
    assert "one block is left out" in addnorm("-cd", ROOT / "docs/llama", *COMPARE, *options).succeeded()
    assert {settings.model.depth for settings in trained} == {2}


@pytest.mark.rare
def test_keys_that_belong_together_and_an_orderings_option_are_tuned(addnorm, trained):
    options = ["+init=normal,xavier", "ordering.streams=3,2", "compare.tune=[init,ordering.streams]"]
    addnorm(
        *COMPARE, *options, "model.depth=4,2", "report.across=model.depth", "report.baseline=mhc/rms[depth=2]"
    ).succeeded()
    assert {(own.model.init, own.model.embed_std) for own in trained} == {("normal", 0.02), ("xavier", 1)}
    assert summary().choice["mhc/rms[depth=4]"] == "streams=2, init=xavier, embed_std=1.0"
    assert summary().choice["pre/rms[depth=2]"] == "init=normal, embed_std=0.02"
    assert summary().p.count() == 3


@pytest.mark.rare
def test_a_cut_pilot_of_a_tuned_key_tests_nothing(addnorm, trained, monkeypatch):
    command, formula = [*COMPARE, "model.embed_std=0.02,1", "compare.tune=model.embed_std"], job._train
    with monkeypatch.context() as patched:
        patched.setattr(job, "_train", lambda *given: formula(*given) if len(trained) < 8 else 1 / 0)
        assert "mhc/rms is untested: its pilot stopped at an error" in addnorm(*command).refused()
    addnorm(*command).succeeded()
    assert summary().conclusion["mhc/rms"] == "better"


@pytest.mark.parametrize(
    "options, message",
    [
        (["report.across=depth"], "report.across=depth is no key"),
        (["report.across=model.depth,optim.name"], "Write a list as [a,b]"),
        (["report.across=data.path"], "losses on different data"),
        (["report.across=data.context"], "different data or windows"),
        (["report.across=seed"], "Seeds are always paired"),
        (["compare.tune=model.embed_std"], "needs values to choose from"),
        (["compare.tune=ordering"], "orderings and norms compared"),
        (["report.across=model.depth", "report.baseline=pre/rms[depth=3]"], "Choose from mhc/rms[depth=4], pre/"),
    ],
)
def test_a_mistaken_role_stops_it_before_any_run(addnorm, tmp_path, options, message):
    assert message in addnorm(*COMPARE, *options).refused()
    assert not (tmp_path / "lab").exists()


def test_a_weak_baseline_is_told_to_train_for_longer(addnorm, trained, tmp_path):
    output = addnorm(*COMPARE, "ordering=pre", "model.depth=1").succeeded()
    assert "Run the sweep with more steps: trainer.max_steps=800\n" in output.partition("The answer")[2]
    for name in "table.md", "table.tex":
        assert "does not beat a table of counts" in (tmp_path / "lab" / name).read_text().partition("Against")[2]


@pytest.mark.slow
@pytest.mark.figures
def test_the_figures_name_what_varies_and_clip_nothing(addnorm, trained, figures):
    for depth, dim in (8, 16), (2, 32):  # Two keys that vary together.
        figures.clear()
        sizes = [f"model.depth={depth}", f"model.dim={dim}", "optim.name=muon,adamw", "model.rotary_base=12345.678"]
        addnorm(*COMPARE, *sizes, "report.across=[model.depth,model.dim]").succeeded()
    assert [name for name in figures if "model" in name] == ["loss_vs_model.depth"]
    assert figures["loss_vs_model.depth"].get_suptitle().endswith("by model.depth and model.dim")
    assert [panel.get_title() for panel in figures["differences"].axes] == ["optim=adamw", "optim=muon"]
    order = [label.get_text() for label in figures["differences"].axes[0].get_yticklabels()]
    assert order == [
        f"{name}/rms[{sizes}]" for name in ("mhc", "pre") for sizes in ("depth=8,dim=16", "depth=2,dim=32")
    ]
    assert [panel.get_xlabel() for panel in figures["loss_vs_cost"].axes] == ["parameters", "seconds for one run"] * 2
    for figure in figures.values():
        figure.draw_without_rendering()
        drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert drawn.x0 >= 0 and drawn.y0 >= 0 and drawn.x1 <= width and drawn.y1 <= height

"""`compare.variants` and the choice of baselines, with a formula in the place of training."""

import json
import math
import shlex

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.command import job
from blocks.experiments.store.plan import read_plan
from helpers import HERE, learned
from scipy import stats

COMPARE = ["experiment=compare", "hydra/launcher=basic", "optim.lr=0.01", "compare.seeds=3", "out=lab"]
GRID = [*HERE, "seed=0,1", "out=lab"]
LOSSES = {"pre": 1.7, "post": 1.8, "ihc": 1.6, "attnres": 1.65}


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    log = []

    def formula(settings, folder, known, alone):
        log.append(settings)
        loss = LOSSES[settings.ordering.name] + 0.01 * settings.ordering.arguments.get("group", 0)
        loss += 0.3 * (settings.model.depth == 1) + 0.08 * math.log2(settings.optim.lr / 0.01) ** 2
        loss += np.random.default_rng(int(folder.name[-8:], 16)).normal(0, 0.001)
        return learned(loss)

    monkeypatch.setattr(job, "_train", formula)
    return log


def baselines(out="lab"):
    return set(pd.read_csv(f"{out}/comparisons.csv").baseline)


@pytest.mark.parametrize(
    "first, later, baseline",
    [
        ("ordering=post,pre norm=rms,layer", "ordering=pre norm=dyt", "pre/rms"),
        ("ordering=post,ihc", "ordering=pre", "post/layer"),
        ("ordering=attnres ordering.group=3,2", "ordering=attnres ordering.group=1", "attnres/layer[group=3]"),
    ],
)
def test_a_new_folder_takes_what_was_listed_first_and_keeps_it(addnorm, first, later, baseline):
    for command in [*GRID, *first.split()], [*GRID, *later.split()], ["experiment=report", "out=lab"]:
        addnorm(*command).succeeded()
        assert baselines() == {baseline}


@pytest.mark.slow
@pytest.mark.parametrize(
    "first, baseline", [("ordering=pre norm=layer,dyt", "pre/layer"), ("ordering=ihc,post norm=dyt,layer", "ihc/dyt")]
)
def test_an_older_folder_keeps_its_baseline(addnorm, tmp_path, first, baseline):
    addnorm(*GRID, *first.split()).succeeded()
    plan = json.loads((tmp_path / "lab/sweep.json").read_text())
    del plan["baselines"]
    older = plan | {"format": 3, "baseline": None, "variants": sorted(plan["variants"])}
    (tmp_path / "lab/sweep.json").write_text(json.dumps(older))
    addnorm(*GRID, "ordering=pre", "norm=rms").succeeded()
    assert baselines() == {baseline}


def test_listed_variants_against_two_baselines(addnorm, trained):
    variants = "compare.variants=[pre/rms,attnres/layer[group=3],attnres/layer]"
    output = addnorm(*COMPARE, variants, "report.baseline=[pre/rms,attnres/layer]").succeeded()
    plain, grouped = "attnres/layer[group=1]", "attnres/layer[group=3]"
    summary = pd.read_csv("lab/summary.csv")
    assert (list(summary.variant), set(summary.baseline)) == ([plain, grouped, "pre/rms"], {"pre/rms"})
    losses = pd.read_csv("lab/runs.csv").query("stage == 'test'").groupby("variant").val_loss.agg(list)
    compared = pd.read_csv("lab/comparisons.csv").set_index(["variant", "baseline"])
    assert list(compared.index) == [(plain, "pre/rms"), (grouped, "pre/rms"), (grouped, plain)]
    for (variant, baseline), row in compared.iterrows():
        expected = stats.ttest_rel(losses[variant], losses[baseline]).confidence_interval(1 - 0.05 / 3)
        assert (row.low, row.high) == pytest.approx(tuple(expected))
    assert list(summary.low[:2]) == list(compared.low[:2])
    assert f"{grouped} is better than pre/rms" in output and f"Against {plain}" in output
    assert "pre/rms with one block 2.00" in output

    output = addnorm("experiment=report", "out=lab", f"report.baseline=[{grouped}]").succeeded()
    assert baselines() == {grouped}
    assert "pre/rms with one block 2.00" in output and "baseline with one block" not in output
    assert pd.read_csv("lab/yardsticks.csv").variant.dropna().tolist() == ["pre/rms"]


@pytest.mark.slow
def test_an_entry_takes_from_the_sweep_what_it_leaves_open(addnorm, tmp_path):
    variants = "compare.variants=[ihc,ihc/dyt[streams=3,alpha=2]]"
    addnorm(*COMPARE, variants, "norm=rms", "ordering.streams=2").succeeded()
    assert read_plan(tmp_path / "lab").baselines == ["ihc/rms[streams=2]"]
    results = [json.loads(path.read_text())["settings"] for path in tmp_path.glob("lab/*/result.json")]
    found = {(own["ordering"]["streams"], own["norm"]["name"], own["norm"].get("alpha")) for own in results}
    assert found == {(2, "rms", None), (3, "dyt", 2)}


@pytest.mark.slow
def test_a_confirmation_keeps_both_baselines(addnorm, tmp_path, monkeypatch):
    monkeypatch.setattr("blocks.experiments.report.confirmation.FRESH_SEEDS", 2)
    output = addnorm(*GRID, "ordering=pre,post,ihc", "report.baseline=[post,pre]").succeeded()
    for command in [line for line in output.splitlines() if line.startswith("  addnorm")]:
        addnorm(*shlex.split(command)[1:], "hydra/launcher=basic").succeeded()
    assert read_plan(tmp_path / "lab/confirm").baselines == ["post/layer", "pre/layer"]
    assert len(pd.read_csv("lab/confirm/comparisons.csv")) == 3


@pytest.mark.parametrize(
    "options, message",
    [
        (["compare.variants=[pre/rms]", "ordering=post"], "leave out ordering="),
        (["compare.variants=[pre/rms]", "norm=layer"], "leave out norm="),
        (["compare.variants=pre/rms,post/rms"], "Write a list as [a,b]"),
        (["compare.variants=[pre/rms[3]]"], "Write a variant like"),
        (["compare.variants=[ihc/rms[group=3]]"], "no option group. It has ordering.streams"),
        (["compare.variants=[pre/nothing]"], "norm/nothing"),
        (["compare.variants=[pre/rms]", "report.baseline=[pre/rms,ihc/rms]"], "ihc/rms is not in this sweep"),
    ],
)
def test_a_mistaken_list_stops_it_before_any_run(addnorm, tmp_path, options, message):
    assert message in addnorm(*COMPARE, *options).refused()
    assert not (tmp_path / "lab").exists()

import copy
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import HERE, STORED, read_result, run_addnorm


@pytest.mark.slow
@pytest.mark.figures
def test_an_older_sweep_is_set_beside_the_counts(addnorm, lab):
    output = addnorm("experiment=report", "out=sweep").succeeded()
    losses = pd.read_csv("sweep/yardsticks.csv").set_index("name").loss
    assert losses["frequencies"] == pytest.approx(pd.read_csv("sweep/runs.csv").frequency_loss[0])
    assert f"pre/layer (2.283) against pairs ({losses['pairs']:.3f}) and triples" in output
    assert (lab / "sweep/blocks_1.svg").exists()
    (lab / "book.txt").unlink()
    assert "these losses: frequencies " in addnorm("experiment=report", "out=sweep").succeeded()


@pytest.mark.slow
@pytest.mark.figures
def test_the_loss_without_a_block_is_explained(addnorm, tmp_path):
    addnorm(*HERE, "seed=0,1").succeeded()
    assert "skipping" in (tmp_path / "sweep/report.html").read_text()


@pytest.mark.figures
def test_panels_share_a_scale_that_spans_the_differences(addnorm, tmp_path, figures):
    result = read_result(STORED / "single")
    grid = itertools.product([2, 4], [8, 16], ["pre", "post"], [0.01, 0.1], [0, 1])
    for index, (depth, dim, ordering, lr, seed) in enumerate(grid):
        result["settings"] |= {"ordering": {"name": ordering}, "seed": seed}
        result["settings"]["model"] |= {"depth": depth, "dim": dim}
        result["settings"]["optim"]["lr"] = lr
        result["val_loss"] = 1.8 - depth / 50 + (ordering == "post") * (dim + seed) / 200 + 1.2 * (lr == 0.1)
        (tmp_path / f"sweep/{index}").mkdir(parents=True)
        (tmp_path / f"sweep/{index}/result.json").write_text(json.dumps(result))
    addnorm("experiment=report", "out=sweep").succeeded()
    assert list(figures) == ["loss_vs_lr", "differences", "loss_vs_model.depth", "loss_vs_model.dim"]
    for name, panels in ("loss_vs_lr", 4), ("loss_vs_model.depth", 2):
        ((bottom, top),) = {panel.get_ylim() for panel in figures[name].axes}
        assert len(figures[name].axes) == panels
        assert 1.65 < bottom < 1.72 < 1.845 < top < 2.2
    ((left, right),) = {panel.get_xlim() for panel in figures["differences"].axes}
    summary = pd.read_csv("sweep/summary.csv")
    assert left < summary.low.min() < summary.high.max() < right < 0.3


def test_thirty_variants_have_lines_of_their_own():
    from blocks.experiments.report.canvas import styles_for

    assert len({(style["color"], style["linestyle"]) for style in styles_for(list(range(30))).values()}) == 30


def write_large_sweep(out):
    """3,600 runs in 100 settings, in which the ranking changes with the width."""
    result, generator = read_result(STORED / "single"), np.random.default_rng(0)
    variants = itertools.product(["post", "pre"], ["layer", "rms"])
    grid = itertools.product(range(1, 11), range(8, 88, 8), variants, [1e-3, 3e-3, 1e-2], range(3))
    for index, (depth, dim, (ordering, norm), lr, seed) in enumerate(grid):
        own = copy.deepcopy(result)
        own["settings"] |= {"ordering": {"name": ordering}, "norm": {"name": norm}, "seed": seed}
        own["settings"]["model"] |= {"depth": depth, "dim": dim}
        own["settings"]["optim"]["lr"] = lr
        own["val_loss"] = 2 - lr + (ordering == "post") * (dim - 44) / 100 + generator.normal(0, 0.001)
        shutil.copytree(STORED / "single", out / str(index), ignore=shutil.ignore_patterns(".*", "*.ckpt", "*.yaml"))
        (out / str(index) / "result.json").write_text(json.dumps(own))


@pytest.mark.rare
def test_a_large_sweeps_report_stays_small(tmp_path):
    write_large_sweep(tmp_path / "sweep")
    output = run_addnorm("experiment=report", "out=sweep", cwd=tmp_path).succeeded()
    assert (tmp_path / "sweep/report.html").stat().st_size < 5e6
    assert 12 <= output.count("Caution:") <= 36  # For the twelve settings that are printed.
    assert max(len(line) for line in output.splitlines() if "Caution" in line) < 500
    assert len(pd.read_csv(tmp_path / "sweep/summary.csv")) == 400
    assert (tmp_path / "sweep/report.html").read_text().count("<h3>") == 100


@pytest.mark.slow
@pytest.mark.figures
def test_a_sweep_in_which_every_run_failed_has_a_report(addnorm, tmp_path):
    output = addnorm(*HERE, "ordering=pre,post", "model.dim=4000000,8000000").refused()
    assert "pre/layer is untested: 1 of 1 runs ended in an error." in output
    assert "No variant learned" not in output
    assert (tmp_path / "sweep/report.html").exists()

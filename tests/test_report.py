import copy
import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import STORED, read_result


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


@pytest.mark.slow
def test_a_large_sweeps_report_stays_small(addnorm, tmp_path):
    write_large_sweep(tmp_path / "sweep")
    output = addnorm("experiment=report", "out=sweep").succeeded()
    assert (tmp_path / "sweep/report.html").stat().st_size < 5e6
    assert 2 <= output.count("Caution:") <= 5
    assert "flips with model.dim for 4 of 6 pairs" in output
    assert max(len(line) for line in output.splitlines() if line.startswith("Caution")) < 500
    assert len(pd.read_csv("sweep/summary.csv")) == 400
    assert (tmp_path / "sweep/report.html").read_text().count("<h3>") == 100

"""`model.parameters`: equal budgets."""

import pandas as pd
import pytest
from blocks.experiments.command.assembly import build_model, sized
from blocks.experiments.errors import UserError
from blocks.experiments.trained import load_model
from blocks.experiments.training.sizing import widths_for
from helpers import DESIGNS, HERE, ROOT, TINY, read_result, sampled, settings_for
from hypothesis import given
from hypothesis import strategies as st


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@given(st.integers(1000, 10**10), st.integers(1, 48), st.sampled_from([1, 4, 32]), st.sampled_from([1, 2, 8 / 3, 4]))
def test_widths_are_found_whenever_any_would_do(target, depth, step, ratio):
    def count(widths):
        return depth * (4 * widths[0] + 2 * widths[1]) * widths[0] + 200 * widths[0]

    try:
        widths = widths_for(target, count, step, ratio)
    except UserError:
        for dim in range(step, 20000, step):
            assert abs(count((dim, round(ratio * dim))) / target - 1) > 0.03
    else:
        assert widths.dim % step == 0 and abs(count(widths) / target - 1) <= 0.03
        assert ratio / 3 <= widths.ff_dim / widths.dim <= 3 * ratio


CASES = [(ordering, depth) for ordering in ["pre", "parallel", *DESIGNS] for depth in (2, 12)]


@pytest.mark.parametrize(
    "ordering, depth", sampled(CASES, ("pre", 2), ("mhc", 12), ("attnres", 2), ("gated", 2), rest="rare")
)
def test_each_design_and_depth_gets_the_budget(ordering, depth):
    options = [f"ordering={ordering}", f"model.depth={depth}", f"model.tie_head={depth == 2}"]
    settings = settings_for("experiment=compare", "model.parameters=100000", *options)
    assert size(build_model(settings, 97)) == pytest.approx(100000, rel=0.03)
    assert sized(settings, 97).model.dim % 4 == 0


@pytest.mark.slow
def test_designs_of_equal_size_share_a_setting_and_load_again(addnorm):
    addnorm(*HERE, "ordering=pre,mhc", "model.parameters=30000", "trainer.keep_checkpoints=true").succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert list(runs.parameters) == pytest.approx([30000] * 2, rel=0.03)
    assert (runs.setting.nunique(), runs.derived_dim.nunique()) == (1, 2)
    assert [size(load_model(f"sweep/{run}")[0]) for run in runs.run] == list(runs.parameters)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", pytest.param("huggingface", marks=pytest.mark.pretrained)])
def test_a_users_architecture_gets_the_budget(addnorm, architecture):
    command = ["-cd", ROOT / "docs/llama", "experiment=train", *TINY, f"architecture={architecture}", "ordering=pre"]
    addnorm(*command, "model.dim=24", "model.heads=2", "out=given").succeeded()
    target = read_result("given")["parameters"]
    addnorm(*command, "model.heads=2", f"model.parameters={target + 100}", "out=derived").succeeded()
    assert read_result("derived")["settings"]["model"]["derived_dim"] == 24
    assert size(load_model("derived")[0]) == pytest.approx(target + 100, rel=0.03)


@pytest.mark.parametrize(
    "options, message",
    [
        (["ordering=pre,mhc", "model.parameters=1743"], "cannot be met by ordering=mhc with model.depth=2"),
        (["model.depth=2,2000", "model.parameters=30000"], "the blocks alone have more"),
        (["model.dim=16,32", "model.parameters=30000"], "model.parameters decides the width"),
    ],
)
def test_a_budget_that_cannot_be_met_stops_the_sweep_before_any_run(addnorm, tmp_path, options, message):
    assert message in addnorm(*HERE, *options).refused()
    assert not (tmp_path / "sweep").exists()

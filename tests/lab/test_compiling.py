"""`trainer.compile`."""

import functools

import pandas as pd
import pytest
import torch
from blocks.experiments.trained import load_model
from helpers import TINY, read_result, run_name

TRAIN = ["experiment=train", *TINY, "trainer.max_steps=12"]


def assert_trains_alike(addnorm, *options):
    for out, flag in ("eager", "false"), ("compiled", "true"):
        addnorm(*TRAIN, *options, f"trainer.compile={flag}", f"out={out}").succeeded()
    assert read_result("compiled")["val_loss"] == pytest.approx(read_result("eager")["val_loss"], abs=1e-3)
    tables = [pd.read_csv(f"{out}/diagnostics.csv") for out in ("compiled", "eager")]
    pd.testing.assert_frame_equal(*tables, atol=1e-2)
    keys = [list(torch.load(f"{out}/last.ckpt", weights_only=True)["state_dict"]) for out in ("compiled", "eager")]
    assert keys[0] == keys[1]
    ids = torch.zeros(1, 8, dtype=torch.long)
    torch.testing.assert_close(*(load_model(out)[0](ids) for out in ("compiled", "eager")), rtol=0, atol=0.05)


@pytest.mark.slow
def test_a_run_compiles_one_graph_for_the_steps_that_are_not_measured(addnorm, monkeypatch):
    calls = []

    def noting(graph, _):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=noting))
    with torch.compiler.config.patch(recompile_limit=1):  # Each run of a process starts its count again.
        assert_trains_alike(addnorm, "ordering=ihc", "model.depth=1")
        addnorm(*TRAIN, "ordering=pre", "trainer.compile=true", "trainer.diagnostics=false", "out=other").succeeded()
    assert [calls.count(graph) for graph in dict.fromkeys(calls)] == [12 - 5, 12]


@pytest.mark.parametrize(
    "accelerator", [pytest.param("cpu", marks=pytest.mark.rare), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_run_under_inductor(addnorm, accelerator):
    if accelerator == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    assert_trains_alike(addnorm, "ordering=pre", "model.depth=1", f"trainer.accelerator={accelerator}")


def test_a_compiled_run_has_a_name_of_its_own():
    assert run_name(*TRAIN, "trainer.compile=true") != run_name(*TRAIN)

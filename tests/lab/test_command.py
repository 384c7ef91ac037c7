import shutil
import subprocess
import sys
import tomllib
from collections import deque

import pandas as pd
import pytest
import torch
from blocks.experiments.benchmark import timing
from blocks.experiments.benchmark.speed import verify
from blocks.experiments.errors import UserError
from helpers import DESIGNS, ORDERINGS, ROOT, TINY, read_result, run_addnorm, settings_for

from blocks.residual import NAMED

EXPERIMENTS = sorted(path.stem for path in (ROOT / "configs/experiment").glob("*.yaml"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda p: f"{p.parent.name}={p.stem}")
def test_every_shipped_config_composes_without_the_command(path):
    group, name = path.parent.name, path.stem
    needs = {"benchmark": ["experiment=benchmark"], "architecture": ["experiment=train"]}.get(group, [])
    needs += ["experiment=train"] * (group == "init")
    needs += ["data.path=x"] * (name == "nanogpt")
    settings = settings_for(f"{'+' * (group == 'init')}{group}={name}", *needs, "out=x")
    assert group not in ("ordering", "norm") or getattr(settings, group).name == {"own": "layer"}.get(name, name)
    assert not hasattr(settings, "model") or settings.model.dropout == 0


def test_help_lists_every_experiment(addnorm):
    output = addnorm("--help").succeeded()
    assert f"ordering: {', '.join(sorted(NAMED))}\n" in output
    assert "norm: dyt, layer, own, rms, rms1p\n" in output
    assert all(f"experiment={name}" in output for name in [*EXPERIMENTS, "compare", "deep"] if name != "toy")


@pytest.mark.slow
def test_the_toy_through_the_real_command(tmp_path):
    output = run_addnorm(cwd=tmp_path).succeeded()
    (folder,) = tmp_path.glob("outputs/*/*")
    result = read_result(folder)
    assert "sum - mean" in output
    assert (folder / "toy.png").read_bytes().startswith(b"\x89PNG")
    assert result["max_oracle_error"] < 1e-10
    x = torch.tensor(result["input"], dtype=torch.float64)
    variance = (x + 0.5 * torch.sin(x.roll(1, -1)) + 0.25 * x.flip(-1)).var(-1, correction=0)
    for name in "output_variance", "predicted_variance":
        assert result[name] == pytest.approx((variance / (variance + 1e-5)).tolist())
    assert min(result["output_variance"]) < 0.9
    assert result["change_when_others_perturbed"] == 0
    assert min(result["distance_from_post_ln"].values()) > 1


def toy_equations(norm):
    """From the table in docs/orderings.md, for one block."""

    def f(x):
        return 0.5 * torch.sin(x.roll(1, -1)) + 0.25 * x.flip(-1)

    return {
        "post": lambda x: norm(x + f(x)),
        "pre": lambda x: x + f(norm(x)),
        "sandwich": lambda x: x + norm(f(norm(x))),
        "branch": lambda x: x + norm(f(x)),
        "deepnorm": lambda x: norm(2**0.25 * x + f(x)),
        "mix": lambda x: x + f(norm(x)),
        "scaled_pre": lambda x: x + f(norm(x)),
        "rezero": lambda x: x,
    }


@pytest.mark.slow
def test_the_toy_with_every_ordering_and_norm(addnorm, tmp_path):
    addnorm(f"ordering={','.join(ORDERINGS)}", "out=toys").succeeded()
    addnorm("norm=rms,dyt", "out=toys").succeeded()
    results = [read_result(path.parent) for path in tmp_path.glob("toys/*/result.json")]
    norms = {
        "layer": lambda x: torch.nn.functional.layer_norm(x, (6,)),
        "rms": lambda x: torch.nn.functional.rms_norm(x, (6,), eps=1e-5),
        "dyt": lambda x: torch.tanh(0.5 * x),
    }
    assert len(results) == 10
    for result in results:
        x, y = (torch.tensor(result[name], dtype=torch.float64) for name in ("input", "output"))
        assert (y - toy_equations(norms[result["norm"]])[result["ordering"]](x)).abs().max() < 1e-10
        assert result["max_oracle_error"] < 1e-10


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["experiment=trian"], "trian"),
        (["ordering=prenorm"], "prenorm"),
        (["experiment=ablation", "ordering=pre,psot"], "psot"),
        (["experiment=train", "optim.lrr=1"], "optim.lrr"),
        (["experiment=ablation", "optim.lrr=1"], "optim.lrr"),
        (["experiment=train", "+optim.lrr=1"], "optim.lrr"),
        (["experiment=train", "optim.lr=fast"], "optim.lr=fast"),
        (["experiment=train", "model.depth=2,0"], "model.depth=0"),
        (["experiment=train", "model.init=he"], "xavier"),
        (["experiment=train", *TINY, "model.heads=5"], "must divide"),
        (["experiment=train", *TINY, "model.heads=3,4"], "model.heads=3 must divide model.dim=16"),
        (["experiment=train", "model.depth=2000", "model.dim=1024"], "need at least 440.4 GB"),
        (["experiment=papers", "papers.depths=[2,2000]", "model.dim=4096"], "GB of memory"),
        (["experiment=train", "data.batch_size=1000000000"], "GB of memory"),
        (["experiment=train", "seed=range(0,1000000000000)"], "more than 100,000 jobs"),
        (["experiment=ablation", "seed=range(0,100)", "model.depth=range(1,100)"], "more than 100,000 jobs"),
        (["experiment=train", "optim.lr=interval(0.1,1)"], "no list of values"),
        (["experiment=train", "seed=range(0,0)"], "no values"),
        (["experiment=train", "data.path=missing.txt"], "missing.txt does not exist"),
        (["experiment=ablation", "data.path=."], "is not a file"),
        (["experiment=ablation", "trainer.devices=2"], "one device a job"),
        (["experiment=train", "seed=0,1", "report.baseline=mix"], "Choose from post/layer"),
        (["experiment=nanogpt"], "needs data.path="),
        (["experiment=report"], "Give out="),
        (["experiment=report", "out=nowhere"], "no finished training run"),
        (["train"], "key=value"),
        (["ordering.name=pots"], "ordering=pots"),
        (["experiment=papers", "model.heads=5"], "must divide"),
        (["experiment=train", "+norm._target_=nowhere.Norm"], "cannot load nowhere.Norm"),
    ],
)
def test_a_mistake_gets_a_short_message(addnorm, tmp_path, arguments, message):
    status, output = addnorm(*arguments)
    assert status == 1
    assert not list(tmp_path.rglob("*.json"))
    assert message in output
    assert "Traceback" not in output
    assert len(output.splitlines()) < 20


@pytest.mark.parametrize("name", ["données (1), 'final'.txt", "1e-3"])
def test_paths_are_taken_as_typed(addnorm, tmp_path, name):
    (tmp_path / name).write_text("some text to learn\n" * 20)
    addnorm("experiment=train", *TINY, f"data.path={name}", "out=1e-4").succeeded()
    assert read_result("1e-4")["data_path"] == name


def test_a_broken_yaml_file_is_named(addnorm, tmp_path):
    (tmp_path / "mine/ordering").mkdir(parents=True)
    (tmp_path / "mine/ordering/bad.yaml").write_text("name: [")
    status, output = addnorm("-cd", "mine", "-c", "job", "ordering=bad")
    assert status == 1
    assert "bad.yaml" in output


@pytest.mark.slow
def test_papers_reports_a_claim_that_does_not_reproduce(addnorm):
    output = addnorm("experiment=papers", *TINY, "papers.seeds=1", "papers.depths=[2,4]", "out=papers").succeeded()
    findings = pd.read_csv("papers/papers.csv").groupby("source").holds.all()
    assert len(findings) == 7
    assert findings["Xiong, Lemma 2"]
    assert not findings["Xiong, warm-up"]  # Nothing learns in six steps.
    gains = pd.read_csv("papers/papers.csv").query("source == 'mHC'").measured.str.split().str[1].astype(float)
    assert list(gains) == pytest.approx([1, 1], abs=0.1)  # Nor do the mixes move far.
    assert "not reproduced" in output


def test_an_entrants_time_does_not_depend_on_the_one_before_it(monkeypatch):
    """On this clock a call takes 0.1 ms, and up to ten times that until twenty calls have warmed its caches."""
    now, recent = [0.0], deque(["cold"] * 20, maxlen=20)

    def call(kind):
        now[0] += 1e-4 * (1 + 9 * (1 - recent.count(kind) / 20) ** 8)
        recent.append(kind)

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    calls = {"after another": lambda: call("a"), "after its like": lambda: call("a"), "other": lambda: call("b")}
    assert timing.median_seconds(calls, 5, torch.device("cpu")) == pytest.approx(dict.fromkeys(calls, 1e-4), rel=0.01)


@pytest.mark.rare
def test_benchmark(addnorm, monkeypatch):
    monkeypatch.setattr("blocks.experiments.benchmark.model_costs.SIZES", [(2, 4, 16, 2)])
    monkeypatch.setattr("blocks.experiments.benchmark.rivals.SIZES", [(16, 2)])
    monkeypatch.setattr("blocks.experiments.benchmark.designs.CELLS", [("hc", 16, 2, 1)])
    grid = [
        "shapes=[[1,32],[8,32]]",
        "compile=false",
        "rounds=1",
        "processes=2",
        "tables=[norms]",
        "operations=[post_norm_residual,rms_norm]",
    ]
    addnorm("experiment=benchmark", *(f"benchmark.{option}" for option in grid), "out=speed").succeeded()
    timings, result = pd.read_csv("speed/benchmark.csv"), read_result("speed")
    assert set(timings.entrant) == {"ours", "reference", "eager", "x + s", "memory_efficient"}
    assert len(timings) == (4 + 5) * 2 * 2 * 2 * timings.allocator.nunique()
    assert "forward+backward, memory_efficient" in {row["direction"] for row in result["means"]}
    assert [row["rival"] for row in result["rivals"]] == ["nn.TransformerEncoder", "transformers' Llama"]
    assert [row["entrant"] for row in result["designs"]] == ["ours", "pre"]
    assert max(row["ours"] for row in result["accuracy"]) <= 8
    assert result["models"][0]["ours"] <= result["models"][0]["pytorch"]


@pytest.mark.slow
def test_the_benchmark_of_designs(addnorm, monkeypatch):
    monkeypatch.setattr("blocks.experiments.benchmark.designs.CELLS", [(name, 16, 2, 1) for name in DESIGNS])
    monkeypatch.setattr("blocks.experiments.benchmark.designs.in_fresh_process", lambda run, *given, **_: run(*given))
    grid = ["benchmark=designs", "benchmark.compile=false", "benchmark.rounds=1"]
    assert "Memory kept" in addnorm("experiment=benchmark", *grid, "out=speed").succeeded()
    kept = pd.DataFrame(read_result("speed")["designs"]).pivot(index="design", columns="entrant", values="kept_bytes")
    assert list(kept.transformers.dropna().index) == ["gated", "mhc"]
    assert ((kept.pre < kept.ours) & (kept.ours < kept["tensor operations"])).all()


@pytest.mark.rare
def test_the_benchmarks_of_compiled_norms_and_of_the_first_call(addnorm, monkeypatch):
    monkeypatch.setattr("blocks.experiments.benchmark.compiling.LARGE", [(512, 64)])
    monkeypatch.setattr("blocks.experiments.benchmark.first_call.PROCESSES", 1)
    grid = ["benchmark.tables=[compiling,first_call]", "benchmark.rounds=1"]
    output, result = addnorm("experiment=benchmark", *grid, "out=speed").succeeded(), read_result("speed")
    assert [row["width"] for row in result["compiling"]] == [32, 64, 32, 64]
    assert f"{result['compiling'][-1]['auto'] / result['compiling'][-1]['pytorch']:.2f}" in output
    assert [row["cache"] for row in result["first_call"]] == ["empty"] * 3 + ["filled"] * 3
    assert f"{result['first_call'][1]['over_import']:.2f}" in output


def test_the_benchmark_refuses_a_wrong_result():
    with pytest.raises(UserError, match="off by nan"):
        verify("ours", [torch.tensor([torch.nan])], [torch.ones(1)])


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*.*") if "__pycache__" not in path.parts}


def test_every_package_is_listed_for_the_wheel():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in setup["package-dir"].items()
        for path in (ROOT / folder).rglob("__init__.py")
    }
    assert found == set(setup["packages"])


@pytest.mark.rare
def test_a_wheel_runs_beside_a_users_own_folders(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "outputs", "build", "__pycache__", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", site, source],
        check=True,
    )
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} - {"__pycache__"} == {
        "bin",
        "blocks",
    }
    for folder in "configs", "experiments":
        assert files_in(site / "blocks" / folder) == files_in(source / folder)
    assert files_in(site / "blocks") > files_in(source / "blocks")
    for folder in "configs", "experiments":
        (work / folder).mkdir(parents=True)
        (work / folder / "__init__.py").write_text("raise RuntimeError")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{site}:{work}")
        assert "pkg://blocks.configs" in run_addnorm("--info", "searchpath", cwd=work).succeeded()
        where = [sys.executable, "-c", "import blocks.configs; print(blocks.configs.__path__)"]
        assert str(site) in subprocess.check_output(where, cwd=work, text=True)
        run_addnorm("experiment=ablation", *TINY, "seed=0", "optim.lr=1e-3", "out=sweep", cwd=work).succeeded()
    assert (work / "sweep/report.html").exists()

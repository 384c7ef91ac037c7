"""Nothing of the user's is overwritten, and a damaged file costs only what it held."""

import json
import shutil

import pandas as pd
import pytest
from blocks.experiments.store import files, ownership
from helpers import HERE, TINY, contents, read_result
from matplotlib.figure import Figure
from stored.comparing import LOSS_TOLERANCE, assert_same_table
from stored.test_format1 import COMMANDS

SWEEP, SINGLE = [*HERE, "seed=0,1"], ["experiment=train", *TINY]
REPORT = ["experiment=report", "out=sweep"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, name",
    [
        *((SWEEP, name) for name in ("summary.csv", "runs.csv", "report.html", "loss_vs_lr.png", "sweep.json")),
        *((SWEEP, name) for name in ("checksums.json", "yardsticks.csv", "differences.svg", "loss_vs_model.depth.svg")),
        *((SINGLE, name) for name in ("last.ckpt", "metrics.csv", "diagnostics.csv", "result.json", ".run", ".lock")),
        ([], "config.yaml"),
        ([], "toy.png"),
        (["experiment=papers"], "papers.csv"),
        (["experiment=benchmark"], "benchmark.csv"),
        (["experiment=benchmark"], "benchmark.png"),
        (["experiment=report"], "report.html"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_users_file_is_refused_before_any_work(addnorm, tmp_path, command, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert f"{name} that addnorm did not write" in addnorm(*command, "out=.").refused()
    assert contents(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


@pytest.mark.parametrize("name", ["summary.csv", "report.html"])
def test_an_edited_report_is_not_overwritten(addnorm, lab, name):
    addnorm(*REPORT).succeeded()
    path = lab / "sweep" / name
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))  # As git does on Windows, which is no edit.
    addnorm(*REPORT).succeeded()
    path.write_text(path.read_text() + "my note")
    before = contents(lab / "sweep")
    for command in COMMANDS["sweep"], REPORT:
        assert f"{name} has changed since addnorm wrote it" in addnorm(*command).refused()
    assert contents(lab / "sweep") == before
    path.unlink()
    addnorm(*REPORT).succeeded()


def test_an_edited_figure_of_the_toy_is_not_overwritten(addnorm, tmp_path):
    addnorm("out=toy").succeeded()
    assert "earlier-" not in addnorm("out=toy").succeeded()
    (tmp_path / "toy/toy.png").write_text("mine")
    assert "toy.png has changed" in addnorm("out=toy").refused()


def test_a_report_without_checksums_is_moved_aside_once(addnorm, lab):
    (lab / "sweep/summary.csv").write_text("my,notes\n")
    names = "summary.csv", "runs.csv", "report.html", "loss_vs_lr.png"
    before = {name: (lab / "sweep" / name).read_bytes() for name in names}
    output = addnorm(*REPORT).succeeded() + addnorm(*REPORT).succeeded()
    (aside,) = lab.glob("sweep/earlier-*")
    assert output.count(aside.name) == 1
    assert {path.name: content for path, content in contents(aside).items()} == before


def test_a_kill_while_the_report_is_written_leaves_it_ours(tmp_path, monkeypatch):
    def killed(path, content):
        if path.name == "summary.csv":
            raise KeyboardInterrupt
        path.write_bytes(content)

    ownership.write_listed(tmp_path, {"runs.csv": b"old", "summary.csv": b"old"})
    monkeypatch.setattr(files, "write_bytes", killed)
    with pytest.raises(KeyboardInterrupt):
        ownership.write_listed(tmp_path, {"runs.csv": b"new", "summary.csv": b"new"})
    ownership.check_report_files(tmp_path)
    assert [(tmp_path / name).read_bytes() for name in ("runs.csv", "summary.csv")] == [b"new", b"old"]


@pytest.mark.slow
@pytest.mark.figures
def test_a_sweep_leaves_other_files_alone_and_marks_its_own(addnorm, tmp_path):
    (tmp_path / "multirun.yaml").write_text("mine")
    addnorm(*HERE, "model.depth=1,2", "out=.").succeeded()
    assert (tmp_path / "multirun.yaml").read_text() == "mine"
    for path in set(contents(tmp_path, "*")) - {
        tmp_path / "multirun.yaml",
        tmp_path / "sweep.json",
        tmp_path / ".addnorm.lock",
    }:
        written = path.read_bytes()
        path.write_text("mine")
        with pytest.raises(Exception, match="did not write|has changed"):
            ownership.check_report_files(tmp_path)
        path.write_bytes(written)
    ownership.check_report_files(tmp_path)


@pytest.mark.slow
@pytest.mark.figures
def test_a_users_own_plot_and_config_are_not_taken_for_the_first_releases(addnorm, lab):
    addnorm(*REPORT).succeeded()
    Figure().savefig("sweep/loss_vs_lr.png")
    assert "loss_vs_lr.png has changed" in addnorm(*REPORT).refused()
    (lab / "mine/config.yaml").write_text(addnorm(*SINGLE, "out=mine", "--cfg", "job").succeeded())
    assert "config.yaml that addnorm did not write" in addnorm(*SINGLE, "out=mine").refused()


def zeroed_page(content):
    return content[:12288] + bytes(4096) + content[16384:]


def zeroed_weights(content):
    """Within one tensor's record, so that the archive's structure stays whole."""
    start = content.index(b"data/0") + 200
    return content[:start] + bytes(64) + content[start + 64 :]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-500], zeroed_page, zeroed_weights])
def test_a_damaged_checkpoint_is_named_and_its_run_starts_again(addnorm, lab, damage):
    (checkpoint,) = lab.glob("sweep/*/last.ckpt")
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    assert f"{checkpoint} is damaged" in addnorm(*COMMANDS["sweep"], "trainer.checkpoint_seconds=30").succeeded()
    assert_same_table(checkpoint.with_name("metrics.csv"), lab / "resumed/metrics.csv", LOSS_TOLERANCE)


@pytest.mark.slow
@pytest.mark.figures
def test_damaged_tables_are_named_and_the_rest_is_reported(addnorm, lab):
    damages = [
        ("metrics.csv", lambda text: ""),
        ("metrics.csv", lambda text: text.replace(",", ";")),
        ("metrics.csv", lambda text: "\n".join(text.splitlines()[:5])),
        ("diagnostics.csv", lambda text: "\0" * len(text)),
        ("diagnostics.csv", lambda text: text.replace(".", "x")),
    ]
    *folders, resaved, _ = sorted(path.parent for path in lab.glob("sweep/*/result.json"))
    for folder, (name, damage) in zip(folders, damages, strict=True):
        (folder / name).write_text(damage((folder / name).read_text()))
    (resaved / "metrics.csv").write_text((resaved / "metrics.csv").read_text(), "utf-8-sig", newline="\r\n")
    shutil.copy("sweep/summary.csv", "before.csv")
    output = addnorm(*REPORT).succeeded()
    for folder, (name, _) in zip(folders, damages, strict=True):
        assert f"{folder.name}/{name} is damaged" in output
    assert output.count("is damaged") == 5
    assert_same_table("sweep/summary.csv", "before.csv", 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("content", ["", "[1]", '{"format": 1, "status": "learned"}', '{\n "format": 1,\n "sta'])
def test_a_damaged_result_costs_one_run(addnorm, lab, content):
    result = sorted(lab.glob("sweep/pre*/result.json"))[0]
    loss = read_result(result.parent)["val_loss"]
    result.write_text(content)
    assert f"{result.parent.name}/result.json is damaged" in addnorm(*REPORT).succeeded()
    assert len(pd.read_csv("sweep/runs.csv")) == 6
    assert f"{result} is damaged" in addnorm(*COMMANDS["sweep"], "trainer.checkpoint_seconds=30").succeeded()
    assert read_result(result.parent)["val_loss"] == pytest.approx(loss, abs=LOSS_TOLERANCE)


def test_a_result_from_a_newer_release_is_neither_read_nor_replaced(addnorm, lab):
    result = sorted(lab.glob("sweep/pre*/result.json"))[0]
    result.write_text('{"format": 99}')
    assert "newer addnorm" in addnorm(*REPORT).succeeded()
    assert "newer addnorm" in addnorm(*COMMANDS["sweep"]).refused()
    assert result.read_text() == '{"format": 99}'


def test_the_sweeps_own_damaged_files_are_written_anew(addnorm, lab):
    (lab / "sweep/sweep.json").write_text((lab / "sweep/sweep.json").read_text()[:50])
    (lab / "sweep/summary.csv").write_bytes(bytes(300))
    for marker in lab.glob("sweep/*/.run"):
        marker.write_text("")
    assert "sweep.json is damaged" in addnorm(*REPORT).succeeded()
    assert "sweep.json is damaged" in addnorm(*COMMANDS["sweep"]).succeeded()
    assert len(json.loads((lab / "sweep/sweep.json").read_text())["runs"]) == len(pd.read_csv("sweep/runs.csv")) == 8


def test_a_cut_single_run_without_dotfiles_knows_its_text(addnorm, tmp_path):
    (tmp_path / "text").write_text("the first text\n" * 30)
    addnorm(*SINGLE, "data.path=text", "out=run").succeeded()
    for name in ".run", ".lock", "result.json":
        (tmp_path / "run" / name).unlink()
    (tmp_path / "text").write_text("the text first\n" * 30)
    assert "other settings, text or code" in addnorm(*SINGLE, "data.path=text", "out=run").refused()
    (tmp_path / "text").write_text("the first text\n" * 30)
    addnorm(*SINGLE, "data.path=text", "out=run").succeeded()


def test_mixed_library_versions_get_a_caution(addnorm, lab):
    assert "library versions" not in addnorm(*REPORT).succeeded()
    result = next(lab.glob("sweep/*/result.json"))
    result.write_text(result.read_text().replace('"lightning": "2.6.6"', '"lightning": "2.7.0"'))
    assert "pooled: lightning 2.6.6 (6), 2.7.0 (1)." in addnorm(*REPORT).succeeded()


@pytest.mark.slow
@pytest.mark.parametrize("command", [SINGLE, SWEEP], ids=["alone", "sweep"])
def test_a_text_that_repeats_itself_gets_a_caution(addnorm, tmp_path, command):
    from blocks.experiments.data.text import default_text

    (tmp_path / "twice").write_text(2 * default_text()[:20001], encoding="utf-8")
    output = addnorm(*command, "data.path=twice").succeeded()
    assert "About 100% of the held-out data repeats the training data" in output
    assert "data repeats" not in addnorm(*command, "out=default").succeeded()

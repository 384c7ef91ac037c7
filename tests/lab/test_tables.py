"""`report.runs=`: our statistics for a user's table of runs."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.analysis import from_table
from blocks.experiments.errors import UserError
from helpers import contents
from scipy import stats

LOSSES = {"pre": [2.0, 2.11, 2.2, 2.05], "Früh, früh": [1.91, 2.0, 2.09, 1.96], "=odd<b>": [2.1, 2.0, 2.5, 1.9]}
REPORT = ["experiment=report", "report.runs=my runs (1).csv", "out=stats"]


def table_of(losses):
    rows = [(name, seed, loss) for name in losses for seed, loss in enumerate(losses[name])]
    return pd.DataFrame(rows, columns=["variant", "seed", "val_loss"])


TABLE = table_of(LOSSES)


def read(tmp_path, content):
    (tmp_path / "runs").write_bytes(content if isinstance(content, bytes) else content.encode())
    return from_table.read(tmp_path / "runs", "mine.csv", None)


def notes(study):
    return list(map(str, study.doubts))


@pytest.mark.figures
def test_the_statistics_are_scipys(addnorm, tmp_path):
    TABLE.sample(frac=1, random_state=0).to_csv("my runs (1).csv", index=False)
    for _ in range(2):
        output = addnorm(*REPORT).succeeded()
    summary = pd.read_csv("stats/summary.csv").set_index("variant")
    test, good = stats.ttest_rel(LOSSES["Früh, früh"], LOSSES["pre"]), summary.loc["Früh, früh"]
    assert (good.p, good.low, good.high) == pytest.approx((test.pvalue, *test.confidence_interval(1 - 0.05 / 2)))
    assert summary.conclusion.to_dict() == {"Früh, früh": "better", "pre": "baseline", "'=odd<b>": "undecided"}
    assert summary.lr.isna().all()
    assert "Früh, früh is better than pre by 0.100 nats" in output
    assert "rate" not in output.partition("The answer")[2]
    assert "<b>" not in (tmp_path / "stats/report.html").read_text()
    assert (tmp_path / "stats/differences.svg").exists()


@pytest.mark.figures
def test_each_variant_is_taken_at_its_best_rate(addnorm):
    high = TABLE.assign(lr=0.01, val_loss=TABLE.val_loss.where(TABLE.index != 0) - 0.2)
    pd.concat([TABLE.assign(lr=0.001), high]).assign(note="x").to_csv("my runs (1).csv", index=False, na_rep="nan")
    output = addnorm(*REPORT, "report.baseline=pre").succeeded()
    assert list(pd.read_csv("stats/summary.csv").sort_values("variant").lr) == [0.01, 0.01, 0.001]
    assert "diverged (3 of 4)" in output
    assert "pooled: note." in output


def answer_for(addnorm, losses, *options):
    table_of(losses).to_csv("my runs (1).csv", index=False)
    return addnorm(*REPORT, *options).succeeded()


def test_seeds_that_only_one_variant_has(addnorm):
    losses = {"pre": [2.3, 2.31, 2.32, 2.0, 2.0], "mine": [2.25, 2.261, 2.269]}
    output = answer_for(addnorm, losses)
    assert "pre has the lowest mean loss" in output and "mine is better than pre by 0.050" in output
    assert "only the seeds shared with the baseline (mine 3)" in output
    assert "shared" not in answer_for(addnorm, {name: own[:3] for name, own in losses.items()})


def test_small_losses(addnorm):
    losses = {"pre": [0.00230, 0.00231, 0.00232], "mine": [0.00210, 0.002111, 0.002119]}
    assert "A margin of 0.02 is wide beside a loss of 0.0021" in answer_for(addnorm, losses)
    output = answer_for(addnorm, losses, "report.margin=1e-4")
    assert "mine is better than pre by 0.00020 nats" in output and "is wide" not in output


def test_the_baseline_is_pre_in_any_case_or_else_named(tmp_path):
    clean = TABLE.to_csv(index=False)
    study = read(tmp_path, clean.replace("pre", "Pre"))
    assert (study.baselines, notes(study)) == (["Pre"], [])
    assert read(tmp_path, clean.replace("pre", "usual")).baselines == ["=odd<b>"]


def test_names_that_split_a_variant(tmp_path):
    clean = TABLE.to_csv(index=False)
    assert read(tmp_path, clean.replace("ü", "u\u0308", 1)).runs.variant.nunique() == 3
    assert notes(read(tmp_path, clean)) == []
    (note,) = notes(read(tmp_path, clean.replace("pre", "PRE", 1) + "Total,18,2.07\n"))
    assert "have one run" in note and "PRE, Total, pre" in note
    (note,) = notes(read(tmp_path, clean.replace("pre", "Pre", 2)))
    assert "nearly the name" in note and "Pre, pre" in note


def test_the_table_is_never_replaced_by_its_report(addnorm, tmp_path):
    TABLE.to_csv("my runs (1).csv", index=False)
    addnorm(*REPORT).succeeded()
    before = contents(tmp_path)
    assert "would replace" in addnorm(*REPORT, "report.runs=stats/runs.csv").refused()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "content",
    [
        TABLE.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
        TABLE.to_csv(index=False, lineterminator="\r"),
        "sep=;\n" + TABLE.to_csv(index=False, sep=";", decimal=","),
        TABLE.to_csv(index=False, sep="\t"),
        TABLE.astype({"seed": float}).to_csv(index=False, quoting=1),
        "My runs,,\n,,\n" + TABLE.to_csv(index=False) + ",,\n\n",
        TABLE.rename(columns={"variant": " Variant ", "val_loss": "Val Loss"}).iloc[:, ::-1].to_csv(),
        TABLE.assign(notes='restarted,\nsee "log" 2').to_csv(index=False),
        TABLE.assign(notes="one\ntwo").iloc[:, ::-1].to_csv(index=False),
        TABLE[:6].to_csv(index=False) + TABLE[6:].to_csv(index=False),
        TABLE.to_csv(index=False, sep=";", decimal=",", float_format="%.3f"),
        TABLE.to_csv(index=False, sep="\t", float_format="%.3f"),
        TABLE.assign(lr=0.001).to_csv(index=False, sep="\t", decimal=",", float_format="%.3f"),
    ],
    ids=range(13),
)
def test_a_file_as_a_spreadsheet_saves_it(tmp_path, content):
    runs = read(tmp_path, content).runs
    assert runs.groupby("variant").val_loss.agg(list).to_dict() == LOSSES
    assert list(runs.seed) == [0, 1, 2, 3] * 3


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no header"),
        ("variant,seed,loss\na,0,2\n", "no header with val_loss"),
        ("variant,seed,val_loss\n", "no run with a finite"),
        ("variant,seed,seed,val_loss\n", "two columns named seed"),
        ("variant,seed,val_loss\na,0,2\n\na,0,3\n", "lines 2 and 4: a has seed 0 twice"),
        ("variant,seed,val_loss\na,0,2,31\n", "line 2: it has 4 cells"),
        ('variant,seed,val_loss\na,0,"2,310"\n', "line 2: val_loss is '2,310'"),
        ("variant,seed,val_loss\na,0,#DIV/0!\n", "line 2: val_loss is '#DIV/0!'"),
        ("variant,seed,val_loss\na,0,2\nMean,,2\n", "line 3: seed is ''"),
        ("variant,seed,val_loss\na,0,2\n,1,2\n", "line 3: its variant is empty"),
        ("variant,seed,val_loss\na,0\n", "ends before its val_loss"),
        ("variant,seed,val_loss,lr\na,0,2,0.00\n", "lr is '0.00'"),
        (TABLE.to_csv().encode("utf-16"), "not UTF-8.*report.encoding=utf-16"),
        (TABLE.to_csv().encode("cp1252"), "not UTF-8.*report.encoding=cp1252"),
        ("variant,seed,val_loss\na,0.5,2\n", "seed is '0.5', not a whole"),
        ("variant\tseed\tval_loss\na\t0\t950\na\t1\t1,050\n", "line 3: val_loss is '1,050', which may mean"),
        ("variant\tseed\tval_loss\na\t0\t1,150\na\t1\t1,050\n", "line 2: val_loss is '1,150', which may mean"),
        ("variant;seed;val_loss\na;0;950\na;1;1.050\n", "line 3: val_loss is '1.050', which may mean"),
        ("variant;seed;val_loss\na;0;950.5\na;1;1,050\n", "line 3: val_loss is '1,050', which may mean"),
        ("variant;seed;val_loss\na;999;2,5\na;1.000;2,5\n", "line 3: seed is '1.000', which may mean"),
        ("variant,seed,val_loss,notes\na,0,950.5,\na,1,1,050.5,\n", "line 3: val_loss may be 1 or 1,050.5"),
        ("variant,seed,val_loss,notes\na,0,2,31\n", "line 2: val_loss may be 2 or 2,31"),
        ("a,0,2.1\nvariant,seed,val_loss\na,1,2.2\n", "line 1: a run stands above the header"),
        ('variant,seed,val_loss,"notes\na,0,2.1,5"\na,1,2.2,\n', "line 1: a quote opens"),
        ('variant,seed,val_loss,notes\na,0,2.1,"' + "x" * 200_000, "line 2: .*quote"),
        (TABLE.to_csv(index=False) + "Total,18,24.82\n", "line 14: .*row of totals"),
    ],
    ids=range(26),
)
def test_a_bad_table_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=f"mine.csv.*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("later", ["fine", '"again', 'disk 5"'])
def test_a_stray_quote_drops_no_run(tmp_path, separator, place, later):
    rows = [["variant", "seed", "val_loss"], *(["a", str(seed), "2.5"] for seed in range(5))]
    for row, note in zip(rows, ["notes", "fine", '"restarted', "fine", later, "fine"], strict=True):
        row.insert(place, note)
    with pytest.raises(UserError, match="line 3: a quote opens"):
        read(tmp_path, "\n".join(map(separator.join, rows)))


@pytest.mark.parametrize("missing", ["", "NA", "N/A", "#N/A", "null", "None", "<NA>", "-"])
def test_a_missing_loss_is_no_divergence(tmp_path, missing):
    with pytest.raises(UserError, match=r"line 3: val_loss is .* write nan if the run diverged"):
        read(tmp_path, f"variant,seed,val_loss\na,0,2\na,1,{missing}\n")


@pytest.mark.parametrize(
    "limit, most, message",
    [
        ("from_table.MOST_CHARACTERS", len(TABLE.to_csv(index=False)), "characters"),
        ("table_rows.MOST_RUNS", 12, "runs"),
        ("from_table.MOST_VARIANTS", 3, "variants"),
    ],
)
def test_a_table_beyond_a_limit_is_refused(tmp_path, monkeypatch, limit, most, message):
    monkeypatch.setattr(f"blocks.experiments.analysis.{limit}", most)
    assert len(read(tmp_path, TABLE.to_csv(index=False)).runs) == 12
    with pytest.raises(UserError, match=f"{message}, .* the limit"):
        read(tmp_path, TABLE.to_csv(index=False) + "other,0,2.0\n")


@pytest.mark.parametrize("missing", ["nan", "NaN", "inf", "Infinity", "-inf"])
def test_the_usual_spellings_of_a_diverged_loss_and_a_whole_seed(tmp_path, missing):
    runs = read(tmp_path, f"variant,seed,val_loss\nNone,1e3,{missing}\nNone,3.000,2\nNone,{2**60 + 1},2\n").runs
    assert [(run.seed, run.status) for run in runs.itertuples()] == [
        (3, "learned"),
        (1000, "diverged"),
        (2**60 + 1, "learned"),
    ]
    assert set(runs.variant) == {"None"}


@pytest.mark.parametrize("rate", [1e-3, 3e-4, 0.0123456, 7e-6])
def test_a_rate_that_went_through_float32_is_the_same_rate(tmp_path, rate):
    runs = read(tmp_path, f"variant,seed,val_loss,lr\na,0,2,{rate}\na,1,2,{float(np.float32(rate))}\n").runs
    assert list(runs.lr) == [rate, rate]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_table_as_mlflow_exports_it(addnorm, encoding):
    columns = {"variant": "params.ordering", "seed": "params.seed", "val_loss": "metrics.val_loss"}
    TABLE.rename(columns=columns).assign(variant="other").to_csv("my runs (1).csv", index=False, encoding=encoding)
    given = [f"{ours}:{theirs}" for ours, theirs in columns.items()]
    command = [*REPORT, f"report.encoding={encoding}"]
    assert "'report.columns={variant:params.ordering," in addnorm(*command).refused()
    assert "Quote it" in addnorm(*command, *(f"report.columns={own}" for own in given)).refused()  # As bash expands it.
    assert "no header with rate" in addnorm(*command, f"report.columns={{{','.join(given)},lr:rate}}").refused()
    assert (
        "Früh, früh is better than pre by 0.100"
        in addnorm(*command, f"report.columns={{{','.join(given)}}}").succeeded()
    )


@pytest.mark.parametrize("name", ["B (big)", "0.20", "Früh, früh", "x[1]"])
def test_any_name_can_be_the_baseline(addnorm, name):
    table_of({"a": LOSSES["pre"], name: LOSSES["=odd<b>"]}).to_csv("my runs (1).csv", index=False, encoding="utf-8-sig")
    assert f"Against {name}" in addnorm(*REPORT, f"report.baseline={name}", "report.encoding=utf-8").succeeded()


@pytest.mark.parametrize(
    "column, finished, unfinished",
    [
        ("status", "FINISHED", "FAILED"),
        ("State", "finished", "running"),
        ("attributes.status", "", "KILLED"),
        ("job_status", "done", "crashed"),
    ],
)
@pytest.mark.parametrize("loss", ["4.41", ""])
def test_a_run_that_has_not_finished_is_named_by_its_line(tmp_path, column, finished, unfinished, loss):
    clean = TABLE.assign(**{column: finished}).to_csv(index=False)
    study = read(tmp_path, clean)
    assert (len(study.runs), study.doubts) == (12, [])
    with pytest.raises(UserError, match=rf"not final: line 14 \({unfinished}\)"):
        read(tmp_path, f"{clean}pre,9,{loss},{unfinished}\n")


@pytest.mark.parametrize("status, loss", [("Diverged", np.nan), ("collapsed", 3.1)])
def test_a_run_that_did_not_learn_keeps_its_status(tmp_path, status, loss):
    clean = TABLE.assign(status="finished").to_csv(index=False)
    run = read(tmp_path, f"{clean}pre,9,3.1,{status}\n").runs.query("seed == 9").iloc[0]
    assert (run.status, run.val_loss) == (status.lower(), pytest.approx(loss, nan_ok=True))


@pytest.mark.figures
def test_no_published_number_holds_a_stand_in_for_a_diverged_loss(addnorm, tmp_path):
    table = table_of({"pre": [np.nan, 2.0, 2.01], "post": [2.1, 2.1, 2.11]}).assign(lr=0.01)
    table.to_csv("my runs (1).csv", index=False, na_rep="nan")
    output = addnorm(*REPORT).succeeded()
    summary = pd.read_csv("stats/summary.csv").set_index("variant")
    assert summary.loss.to_dict() == pytest.approx({"post": 6.31 / 3, "pre": np.nan}, nan_ok=True)
    assert summary[["difference", "low"]].isna().all(axis=None)
    assert "post has the lowest mean loss of those that never diverged" in output
    assert set(re.findall(r"\d\.\d{3}", output + (tmp_path / "stats/table.md").read_text())) == {
        "2.103",
        "0.006",
        "0.003",
    }


@pytest.mark.figures
def test_a_second_report_leaves_nothing_of_the_first(addnorm, tmp_path):
    TABLE.assign(lr=0.01).to_csv("my runs (1).csv", index=False)
    addnorm(*REPORT).succeeded()
    (tmp_path / "stats/notes.txt").write_text("mine")
    assert (tmp_path / "stats/loss_vs_lr.svg").exists()
    for out in "stats", "fresh":
        answer_for(addnorm, LOSSES, f"out={out}")
    found, fresh = ({path.name for path in (tmp_path / out).iterdir()} for out in ("stats", "fresh"))
    assert found == fresh | {"notes.txt"}


def test_a_terminal_that_lacks_a_letter_still_gets_the_answer(addnorm, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    answer_for(addnorm, LOSSES)
    assert rb"Fr\xfch, fr\xfch is better than pre" in terminal.buffer.getvalue()

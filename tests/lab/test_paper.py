"""What goes into a paper: the tables in LaTeX and Markdown, the recipe, and the figures."""

import html
import json
import re
import shutil
import subprocess
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.report import curves, markup
from blocks.experiments.report.canvas import styles_for
from helpers import STORED, read_result
from markdown_it import MarkdownIt

NAMES = ["pre", r"\input{x} & 5% #1", "[a]|b <i>*c*</i> &amp;", "*$x^2$ ~ `y`", 'Früh--"β" {', "a_b_ 中", "[l](u)\\"]
DOCUMENT = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{%s/table.tex}\end{document}"
needs_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no LaTeX")


def report_on(addnorm, names, *options):
    rows = [(name, seed, 2 + place * (0.1 + seed / 1000)) for place, name in enumerate(names) for seed in range(3)]
    pd.DataFrame(rows, columns=["variant", "seed", "val_loss"]).to_csv("mine.csv", index=False)
    addnorm("experiment=report", "report.runs=mine.csv", "out=stats", *options).succeeded()


def text_of(path):
    done = subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, encoding="utf-8", check=True)
    return " ".join(done.stdout.split())


def compiled(folder, out):
    (folder / "paper.tex").write_text(DOCUMENT % out)
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, errors="replace")
    assert done.returncode == 0 and "too large" not in done.stdout, done.stdout
    return text_of("paper.pdf")


def test_markdown_shows_the_names_and_the_summarys_numbers(addnorm, tmp_path):
    report_on(addnorm, NAMES)
    page = MarkdownIt("js-default", {"html": True}).render((tmp_path / "stats/table.md").read_text(encoding="utf-8"))
    cells = re.findall("<td.*?>(.*?)</td>", page)
    assert not any("<" in cell for cell in cells)
    cells, row = list(map(html.unescape, cells)), pd.read_csv("stats/summary.csv").iloc[1]
    assert cells[::5] == NAMES
    assert cells[6:10] == ["2.101 ± 0.001", "+0.101", f"[{row.low:+.3f}, {row.high:+.3f}]", "worse"]
    assert "over 3 seeds" in page and "6 comparisons" in page


@pytest.mark.slow
@needs_latex
def test_latex_compiles_and_shows_the_names(addnorm, tmp_path):
    every_character = "".join([*map(chr, range(1, 128)), *markup.IN_EVERY_LATEX, *markup.MATH, "àáâãāăżäåőčç😀"])
    names = [*NAMES, every_character, *(f"v{number}" for number in range(60))]
    report_on(addnorm, names, "report.baseline=[pre,'*$x^2$ ~ `y`']")
    text = compiled(tmp_path, "stats")
    for shown in (
        r"\input{x} & 5% #1 2.101 ± 0.001 +0.101",
        "[a]|b <i>*c*</i> &amp;",
        "Against *$x",
        '--"β" {',
        "U+4E2D",
    ):
        assert shown in text
    assert text.count("v59 ") == 2


@pytest.mark.slow
@pytest.mark.figures("every format")
@needs_latex
def test_a_figures_text_stays_text(addnorm, tmp_path):
    report_on(addnorm, NAMES[:5])
    drawn = "".join(ElementTree.parse("stats/differences.svg").getroot().itertext())
    assert all(name in drawn and name in text_of("stats/differences.pdf") for name in NAMES[:5])
    assert "+0.101" in drawn and "+0.101" in text_of("stats/differences.pdf")
    assert b"/Type3" not in (tmp_path / "stats/differences.pdf").read_bytes()


@pytest.mark.parametrize("name", ["table.tex", "table.md", "comparisons.csv", "differences.pdf", "curves_1.pdf"])
def test_a_users_file_of_such_a_name_is_kept(addnorm, tmp_path, name):
    report_on(addnorm, NAMES[:2])
    (tmp_path / "stats" / name).write_text("mine")
    assert name in addnorm("experiment=report", "report.runs=mine.csv", "out=stats").refused()
    assert (tmp_path / "stats" / name).read_text() == "mine"


def test_the_recipe_of_a_stored_comparison(addnorm, tmp_path):
    shutil.copytree(STORED.parent / "format3", tmp_path, dirs_exist_ok=True)
    addnorm("experiment=report", "out=compare").succeeded()
    assert "Muon for the sublayers' matrices" in (tmp_path / "compare/table.md").read_text()
    for path in tmp_path.glob("compare/*/result.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"muon_share": 0.08}))
    assert "trains 8% of its matrices' weights with Muon" in addnorm("experiment=report", "out=compare").succeeded()
    page = html.unescape((tmp_path / "compare/report.html").read_text())
    for words in (
        "a causal Transformer with depth 1",
        "2 heads, a GELU feed-forward, rotary positions and Xavier initialisation",
        "book.txt for 40 steps, each on 24 sequences of 8 characters",
        "Muon for 8% of the matrices' weights",
        "warms up over 5 steps, holds until 50% of the steps have passed and goes linearly to 0",
        "over 1 to 2 seeds",
        "streams=4, dim=",
        "dim=20, ff_dim=30 for pre/rms",
    ):
        assert words in page


@pytest.mark.figures
def test_the_axis_of_parameters_spans_their_differences(addnorm, tmp_path, figures):
    result = read_result(STORED / "single")
    for ordering, size in ({"name": "pre"}, 106_016), ({"name": "attnres", "group": 3}, 106_080):
        (tmp_path / f"sweep/{size}").mkdir(parents=True)
        own = result | {"parameters": size, "settings": result["settings"] | {"ordering": ordering}}
        (tmp_path / f"sweep/{size}/result.json").write_text(json.dumps(own))
    addnorm("experiment=report", "out=sweep").succeeded()
    left, right = figures["loss_vs_cost"].axes[0].get_xlim()
    assert 106_000 < left < 106_016 < 106_080 < right < 106_100
    assert "group=3 for attnres/" in (tmp_path / "sweep/table.tex").read_text()


@pytest.mark.parametrize("steps", [[10], [10, 20]])
def test_the_validation_loss_has_its_range_over_the_seeds(steps):
    def run(seed, loss):
        metrics = np.array([[0, np.nan, 5, 0, 0], *([step, 1, loss - step / 100, 0, 0] for step in steps)])
        return SimpleNamespace(variant="pre", tables={"metrics.csv": metrics})

    panel = curves.training([run(0, 2.1), run(1, 2.2), run(2, 2.6)], styles_for(["pre"])).axes[0]
    assert list(panel.lines[0].get_ydata()) == pytest.approx([2.3 - step / 100 for step in steps])
    heights = panel.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((2.1 - steps[-1] / 100, 2.5))


@pytest.mark.figures
def test_figures_show_the_baseline_and_the_leaders_of_many_variants(addnorm, tmp_path, figures):
    report_on(addnorm, [f"v{number}" for number in range(40)], "report.baseline=v39")
    labels = [label.get_text() for label in figures["differences"].axes[0].get_yticklabels()]
    assert labels == [*(f"v{number}" for number in range(29)), "v39"]
    assert "30 of the 40 variants" in (tmp_path / "stats/report.html").read_text()
    assert len(pd.read_csv("stats/summary.csv")) == 40

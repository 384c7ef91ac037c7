"""Runs the manual's Python examples, and checks its commands' values, its keys and its links."""

import importlib
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from blocks.experiments import cli
from blocks.experiments.command.launching import Launching
from helpers import ROOT, STORED, settings_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return {page.name: found for page in PAGES if (found := pattern.findall(page.read_text(encoding="utf-8")))}


EXAMPLES = fenced("python")
del EXAMPLES["api.md"]  # Those blocks are signatures. test_api_docs.py runs that page's examples.
SCRIPTS = {page: "".join(found) for page, found in fenced("sh").items()}
COMMANDS = {page: re.findall(r"(?m)^(?:\.venv/bin/)?(addnorm\b.*)", script) for page, script in SCRIPTS.items()}
EVERY_COMMAND = dict.fromkeys(command for found in COMMANDS.values() for command in found)
VERDICT = r"post/layer (is|against) .*pre/layer"
FEW_STEPS = "trainer.max_steps=20 optim.warmup_steps=2 model.depth=1"


def marked(page):
    code = "".join(EXAMPLES[page])
    marks = [pytest.mark.pretrained, pytest.mark.rare] if "from_pretrained" in code else []
    return pytest.param(page, marks=marks + [pytest.mark.slow] * ("import transformers" in code))


@pytest.mark.parametrize("page", list(map(marked, EXAMPLES)))
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(STORED / "single", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert {"blocks", "load_model", "BlockMonitor"} & set(names)


def command_marked(command):
    has_a_large_grid = re.search("experiment=(orderings|ablation)", command)
    return pytest.param(command, marks=[pytest.mark.rare] if has_a_large_grid else [])


class Checked(BaseException):
    """Ends a command at the point where its work would start."""


@pytest.mark.slow
@pytest.mark.parametrize("command", [command_marked(command) for command in EVERY_COMMAND])
def test_commands_pass_every_check(command, addnorm, tmp_path, monkeypatch):
    def stop(*_):
        raise Checked

    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for name in re.findall(r"=(\S+\.txt)", command):
        shutil.copy(STORED / "book.txt", name)
    for name in re.findall(r"=(\S+\.bin)", command):
        np.arange(1000, dtype="<u2").tofile(name)
    for module in cli.TASK_MODULES.values():
        monkeypatch.setattr(importlib.import_module(module, "blocks.experiments"), "run", stop)
    monkeypatch.setattr(Launching, "launch", lambda self, jobs, *_: jobs and stop())
    with pytest.raises(Checked):
        addnorm(*shlex.split(command, comments=True)[1:]).succeeded()


@pytest.mark.slow
def test_the_tutorials_comparison_ends_in_a_verdict(addnorm):
    shutil.copy(STORED / "book.txt", "book.txt")
    arguments = shlex.split(f"{COMMANDS['tutorial.md'][0]} {FEW_STEPS} hydra.launcher.n_jobs=1")[1:]
    assert re.search(VERDICT, addnorm(*arguments).succeeded())


@pytest.mark.slow
@pytest.mark.rare
@pytest.mark.parametrize("page", ["README.md", "tutorial.md"])
def test_the_first_pages_commands_work_in_a_fresh_clone(page, tmp_path):
    """Installs, and runs each line in a shell. Only a bare `addnorm`, as the tutorial types it, gets fewer steps.

    `make test` is left to CI.
    """
    shutil.copytree(ROOT, tmp_path, ignore=shutil.ignore_patterns(".venv", ".git", "outputs"), dirs_exist_ok=True)
    shutil.copy(STORED / "book.txt", tmp_path)
    script = f'addnorm() {{ command addnorm "$@" {FEW_STEPS}; }}\n{SCRIPTS[page].replace("make test", "")}'
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "MAKE"))}
    environment["PIP_CONSTRAINT"] = str(ROOT / "constraints.txt")
    shell = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert shell.returncode == 0, shell.stdout + shell.stderr
    assert len(re.findall(VERDICT, shell.stdout)) == 2


def test_the_table_of_keys_names_every_key_and_no_other():
    table = (ROOT / "docs/experiments.md").read_text().partition("## Keys")[2].partition("\n## ")[0]
    documented = set()
    for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE):
        first, *others = re.findall(r"`(.*?)`", cell)
        documented |= {first, *(first.partition(".")[0] + key if key[0] == "." else key for key in others)}
    config = settings_for("experiment=train").model_dump()
    sections = {name for name in ("data", "model", "optim", "trainer", "report") if config[name]}
    documented = {"compare" if key.startswith("compare.") else key for key in documented}
    assert documented == {f"{name}.{key}" for name in sections for key in config[name]} | set(config) - sections - {
        "task"
    }


def anchors(page):
    """GitHub's names for the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_tutorial_shows_the_files_of_its_idea():
    page, folder = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), ROOT / "docs/mine"
    assert (folder / "idea.py").read_text().partition("import blocks\n\n\n")[2] in page
    for name in "ordering/mine.yaml", "norm/derf.yaml":
        assert f"# {name}\n{(folder / name).read_text()}" in page

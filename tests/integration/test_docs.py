"""Runs the manual's Python examples, and checks its commands' values, its keys and its links."""

import importlib
import re
import shlex
import shutil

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
COMMANDS = [
    line for found in fenced("sh").values() for line in "".join(found).splitlines() if line.startswith("addnorm")
]


def marked(page):
    downloads = "from_pretrained" in "".join(EXAMPLES[page])
    return pytest.param(page, marks=[pytest.mark.pretrained, pytest.mark.rare] if downloads else [])


@pytest.mark.parametrize("page", list(map(marked, EXAMPLES)))
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(STORED / "single", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert {"blocks", "load_model", "BlockMonitor"} & set(names)


def command_marked(command):
    has_a_large_grid = re.search("experiment=(designs|orderings|ablation)", command)
    return pytest.param(command, marks=[pytest.mark.rare] if has_a_large_grid else [])


class Checked(BaseException):
    """Ends a command at the point where its work would start."""


@pytest.mark.slow
@pytest.mark.parametrize("command", [command_marked(command) for command in dict.fromkeys(COMMANDS)])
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
    monkeypatch.setattr(Launching, "launch", lambda self, jobs, title: jobs and stop())
    with pytest.raises(Checked):
        addnorm(*shlex.split(command, comments=True)[1:]).succeeded()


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

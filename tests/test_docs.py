"""Runs the manual's Python examples, and checks its commands' options and its links."""

import re
import shlex

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def fenced(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return {page.name: found for page in PAGES if (found := pattern.findall(page.read_text(encoding="utf-8")))}


EXAMPLES = fenced("python")
COMMANDS = [
    line for found in fenced("sh").values() for line in "".join(found).splitlines() if line.startswith("addnorm")
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    names = {}
    exec("\n".join(EXAMPLES[page]), names)
    assert "blocks" in names


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_compose(command, addnorm, monkeypatch):
    monkeypatch.chdir(ROOT)
    arguments = [re.sub(r"^([\w.]+=[^,\[]+),.*", r"\1", part) for part in shlex.split(command, comments=True)[1:]]
    assert "task:" in addnorm(*arguments, "--cfg", "job").succeeded()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

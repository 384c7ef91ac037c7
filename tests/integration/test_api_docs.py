"""The docstrings of all that is public, and the API reference that is made of them."""

import doctest
import inspect
import re
import runpy
import shutil

import pytest
import torch
from blocks.experiments import diagnostics, trained
from helpers import ROOT, STORED

import blocks

PUBLIC = {name: getattr(blocks, name) for name in blocks.__all__} | {
    "BlockMonitor": diagnostics.BlockMonitor,
    "loss_rises": diagnostics.loss_rises,
    "output_change": diagnostics.output_change,
    "load_model": trained.load_model,
}
PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_lists_every_argument_in_order(name):
    """Or it names the class whose keywords the later ones are. They then have that class's defaults."""
    text, parameters = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name]).parameters
    arguments = [argument for argument in parameters if not argument.startswith("_")]
    if shared := re.search(r"keywords from `(\w+)` on\s+are those of `(\w+)`", text):
        first, others = arguments.index(shared[1]), inspect.signature(PUBLIC[shared[2]]).parameters
        assert [parameters[own].default for own in arguments[first:]] == [
            others[own].default for own in arguments[first:]
        ]
        del arguments[first:]
    assert (
        re.findall(r"^    \**(\w+): ", text.partition("\nArgs:\n")[2].partition("\n\n")[0], re.MULTILINE) == arguments
    )


@pytest.mark.parametrize("name", [name for name in blocks.__all__ if name != "from_pretrained"])
def test_a_signature_names_its_keywords(name):
    assert inspect.Parameter.VAR_KEYWORD not in [
        own.kind for own in inspect.signature(PUBLIC[name]).parameters.values()
    ]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name == "from_pretrained" else []) for name in PUBLIC]
)
def test_a_docstring_has_a_true_example(name, tmp_path, monkeypatch):
    shutil.copytree(STORED / "single", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    imported = {"blocks": blocks, "torch": torch, "nn": torch.nn}
    examples = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, imported, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_the_reference_has_every_public_name_and_no_other():
    assert set(re.findall(r"^### `(\w+)`", PAGE, re.MULTILINE)) == set(PUBLIC)


@pytest.mark.slow
def test_the_reference_is_up_to_date():
    assert runpy.run_path(str(ROOT / "docs/tools/write_api.py"))["page"]() == PAGE, "Run `make docs`."

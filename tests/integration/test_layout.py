"""What docs/layout.md says about the source."""

import ast
import graphlib
import re

import torch
from helpers import ROOT
from torch import nn
from torch.distributed.fsdp import FSDPModule

import blocks

SOURCES = {
    path: ast.parse(path.read_text()) for name in ("blocks", "experiments") for path in (ROOT / name).rglob("*.py")
}
OVERRIDDEN = {"_apply", "_save_to_state_dict", "_load_from_state_dict"}


def private_names(tree):
    """Those that the code reads as attributes, imports, or spells in a string, and does not define itself."""
    words, own = [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
        if isinstance(node, ast.Attribute):
            words.append(node.attr)
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            words += re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words += re.findall(r"\w+", node.value)
    return {word for word in words if re.match("_[A-Za-z]", word)} - own


def test_pytorchs_private_names_stay_in_one_file():
    owners = torch, torch._C, torch.utils, torch.autograd.forward_ad, torch.Tensor, nn.Module(), FSDPModule
    theirs = {"_orig_mod", "_checkpoint_wrapped_module", "_metadata"}.union(*map(dir, owners)) - OVERRIDDEN
    assert private_names(ast.parse("x._version, getattr(x, '_base'), self._modules")) & theirs == {
        "_version",
        "_base",
        "_modules",
    }
    users = {path.name: names for path, tree in SOURCES.items() if (names := private_names(tree) & theirs)}
    assert list(users) == ["private.py"], users


def test_numbas_internals_stay_in_one_file():
    pattern = r"\b(numba|llvmlite)(\.\w+)*\._[A-Za-z]|numba\.core"
    assert [path.name for path in SOURCES if re.search(pattern, path.read_text())] == ["pipeline.py"]


def test_few_classes_lie_between_ours_and_pytorchs():
    assert blocks.PostNormResidual.__mro__.index(nn.LayerNorm) <= 4


def test_legacy_changes_no_class():
    modules = [kind for kind in map(vars(blocks).get, blocks.__all__) if isinstance(kind, type)]
    homes = {
        getattr(member, "__code__", None) for kind in modules for base in kind.__mro__ for member in vars(base).values()
    }
    assert not [code for code in homes - {None} if "/legacy/" in code.co_filename]


def test_the_imports_of_rewiring_have_no_circle():
    imports = {
        path.stem: {
            node.module or name.name
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and node.level == 1
            for name in node.names
        }
        for path, tree in SOURCES.items()
        if path.parent.name == "rewiring"
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("stream") < order.index("installing") < order.index("rewire")

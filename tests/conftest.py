import gc
import importlib.util
import os
import re
import shutil
import sys
from unittest.mock import patch

import numpy
import pytest
import shortcuts
import torch
from helpers import STORED, Backend, Finished
from hypothesis import HealthCheck, settings
from rerouting import through_triton, without_a_kernel

HAS_THE_HUB = importlib.util.find_spec("huggingface_hub") is not None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# For the processes that tests start: spinning threads crawl when more of them run than there are cores.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# Torch leaves a million objects, and looking through them for garbage took a fifth of the tests' time.
gc.set_threshold(100_000)
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core. Tests of threads set their own number.
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """A `heavy` test is quick only on the CPU kernel, and takes minutes in Triton's interpreter."""
    for item in items:
        if item.get_closest_marker("heavy") and (backend := item.callspec.params["backend"]) != "fused":
            item.add_marker("rare" if backend == "interpreted" else "slow")


@pytest.fixture(scope="session", autouse=True)
def quicker_hydra():
    with pytest.MonkeyPatch.context() as patched:
        shortcuts.take(patched)
        yield


@pytest.fixture
def short_sinkhorn(monkeypatch):
    """For compilers and exporters, which unroll its twenty equal rounds in every step."""
    monkeypatch.setattr("blocks.streams.mhc.ROUNDS", 2)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Only a `pretrained` test may ask Hugging Face, where PEFT would otherwise look for a local folder's name."""
    if HAS_THE_HUB and not request.node.get_closest_marker("pretrained"):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # First, since its import reads the next.
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def garbage(monkeypatch):
    """What leaves the meta device holds a number that no initialiser gives."""
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, 77, **options))


@pytest.fixture
def addnorm(tmp_path, monkeypatch, capsys, request):
    """Runs the command in this process, in an empty folder, which saves seconds of imports."""
    from blocks.experiments import cli
    from blocks.experiments.command import user_code

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["addnorm", *map(str, arguments)])
        user_code._source.cache_clear()
        status, message = 0, ""
        try:
            cli.main()
        except SystemExit as stop:
            status, message = (1, stop.code) if isinstance(stop.code, str) else (stop.code, "")
        captured = capsys.readouterr()
        for caution in re.findall("^ *Caution: .*", captured.out, re.MULTILINE):
            assert re.search(r": (addnorm .*|'?[+\w.]+=[^:]+|'report.columns=.*')$", caution), "Nothing to type"
        return Finished(status, captured.err + captured.out + message)

    if not (figures := request.node.get_closest_marker("figures")):
        monkeypatch.setattr("blocks.experiments.report.publish._figures", lambda *_: [])
    elif not figures.args:
        for name in "png", "pdf":
            monkeypatch.setattr(f"blocks.experiments.report.publish.{name}", lambda figure, name=name: name.encode())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    with patch.dict(os.environ):
        yield run
    torch.set_num_threads(threads)
    for name, module in list(sys.modules.items()):  # The next test's own code may have the same names.
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def figures(monkeypatch):
    """A report's figures by name, kept instead of rendered. The test also needs the mark `figures`."""
    kept = {}

    def keep(figure, name, contents):
        kept.setdefault(name, figure)
        return "image"

    monkeypatch.setattr("blocks.experiments.report.publish._render", keep)
    return kept


@pytest.fixture
def lab(tmp_path):
    """The `addnorm` fixture's folder, holding what the first release wrote."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(
    params=[
        "reference",
        "fused",
        "fallback",
        pytest.param("interpreted", marks=pytest.mark.triton),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    """Every back end. `interpreted` sends CPU tensors through the Triton kernels, in Triton's interpreter."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param in ("interpreted", "cuda") and "float64" in request.node.name:
        pytest.skip("the Triton kernels take no float64")
    if request.param == "interpreted":
        if torch.cuda.is_available():
            pytest.skip("the kernels run on the GPU instead")
        through_triton(monkeypatch)
    if request.param == "fallback":
        without_a_kernel(monkeypatch)
    with numpy.errstate(over="ignore", invalid="ignore"):  # The interpreter computes with NumPy.
        yield Backend(request.param)

import contextlib
import importlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional as F

import blocks

ROOT = Path(__file__).parents[1]
ADDNORM = str(Path(sys.executable).parent / "addnorm")
ORDERINGS = ["post", "pre", "sandwich", "branch", "deepnorm", "mix", "scaled_pre", "rezero"]
DESIGNS = ["hc", "mhc", "ihc", "attnres", "gated"]
EVERY_ORDERING = [*ORDERINGS, "parallel", *DESIGNS]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
both_norms = pytest.mark.parametrize("center", [True, False], ids=["layer", "rms"])


TINY = ["model.dim=16", "model.depth=2", "data.context=8", "data.val_tokens=64", "trainer.max_steps=6"]


HERE = ["experiment=train", *TINY, "hydra/launcher=basic", "out=sweep"]
STORED = ROOT / "tests/stored/format1"


def sampled(cases, *sample, rest="rare"):
    """Parameters for a test. Those outside the sample get a marker, and so run in fewer of the checks."""
    assert all(case in list(cases) for case in sample)
    marked = getattr(pytest.mark, rest)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[] if case in sample else marked)
        for case in cases
    ]


def seeded(build, *arguments, seed=0, **options):
    torch.manual_seed(seed)
    return build(*arguments, **options)


def contents(folder, pattern="**/*"):
    return {path: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


class Finished(NamedTuple):
    status: int
    output: str

    def succeeded(self):
        assert self.status == 0, self.output
        return self.output

    def refused(self):
        assert self.status == 1, self.output
        assert "Traceback" not in self.output
        return self.output


def run_addnorm(*arguments, cwd=None):
    """The real command, in a process of its own."""
    done = subprocess.run([ADDNORM, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=600)
    return Finished(done.returncode, done.stderr + done.stdout)


def read_result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def settings_for(*overrides):
    from blocks.experiments.command.reading import read_settings
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        return read_settings(compose("config", list(overrides)))


def run_name(*overrides):
    from blocks.experiments.command.identity import run_id

    return run_id(settings_for(*overrides))


class Backend:
    """The public functions on one back end, taking and returning CPU tensors."""

    def __init__(self, name):
        self.name = name

    def __getattr__(self, function):
        def call(*arguments, **options):
            device = "cuda" if self.name == "cuda" else "cpu"
            arguments = [value.to(device) if isinstance(value, torch.Tensor) else value for value in arguments]
            backend = {"reference": "reference", "fallback": "auto"}.get(self.name, "fused")
            result = getattr(blocks, function)(*arguments, **options, backend=backend)
            return tuple(tensor.cpu() for tensor in result) if isinstance(result, tuple) else result.cpu()

        return call

    def norm(self, x, weight=None, bias=None, eps=1e-5, center=True, **options):
        return self.layer_norm(x, weight, bias, eps, **options) if center else self.rms_norm(x, weight, eps, **options)


def inputs(*shape, dtype=torch.float32):
    """Random x, sublayer output, weight and bias that need gradients."""
    return [torch.randn(size).to(dtype).requires_grad_() for size in (shape, shape, shape[-1:], shape[-1:])]


def oracle(x, s, weight, bias, eps=1e-5, center=True):
    if center:
        return F.layer_norm(x + s, x.shape[-1:], weight, bias, eps)
    y = F.rms_norm(x + s, x.shape[-1:], weight, eps)
    return y if bias is None else y + bias


def with_gradients(output, tensors):
    """The output and its gradients under an upstream gradient that depends on the shape alone."""
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return [output, *torch.autograd.grad(output, tensors, upstream)]


def runs_on_the_kernel(module, x):
    with kernel_calls() as calls:
        module(x)
    return "forward" in calls


def dtype_under_cuda_autocast(module, shape, dtype):
    """Fake tensors go through PyTorch's real rules for CUDA, without a GPU."""
    from torch._subclasses import FakeTensorMode

    # `contiguous` would ask for the real device.
    with FakeTensorMode(), torch.no_grad(), patch.object(torch.Tensor, "contiguous", lambda tensor: tensor):
        parameters = {name: torch.empty(p.shape, dtype=p.dtype, device="cuda") for name, p in module.named_parameters()}
        x, usual = torch.empty(shape, dtype=dtype, device="cuda"), torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        try:
            return torch.func.functional_call(module, parameters, x).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", usual)


def randomize(module):
    """Unit weights and zero biases hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def disturb(module, size=0.3):
    """`randomize`, and a design's matrices too, which start at or near zero."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.dim() == 1 or "design." in name:
                parameter.add_(size * torch.randn_like(parameter))
    return module


@contextlib.contextmanager
def kernel_calls():
    """The CPU kernel's launches, in order. A right answer alone could also come from the reference."""
    from blocks.kernels import operators

    calls = []

    def noting(name, direction):
        operator = getattr(operators, name)

        def call(*arguments):
            results = operator(*arguments)
            if (results if name == "norm" else results[0]) is not None:
                calls.append(direction)
            return results

        return patch.object(operators, name, call)

    with noting("norm", "forward"), noting("add_norm", "forward"), noting("backward", "backward"):
        yield calls


def peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def start_python(code, *arguments, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))} | environment
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def finish(process):
    output = process.communicate(timeout=900)[0]
    assert process.returncode == 0, output
    return output


def on_ranks(count, folder, function, *arguments):
    """Runs `function(rank, *arguments)` in a gloo group. Its processes are forked, which saves them their imports."""
    inductor = importlib.import_module("torch._inductor.config")
    importlib.import_module("torch.distributed.fsdp")
    importlib.import_module("torch.distributed.checkpoint.state_dict")
    store = f"file://{tempfile.mkdtemp(dir=folder)}/store"

    def run(rank):
        torch.set_num_threads(1)  # A fork has none of its parent's threads.
        inductor.compile_threads = 1  # Or Inductor would wait for its pool of them.
        torch.compiler.reset()
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=count)
        function(rank, *arguments)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()

    processes = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=900)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count


def run_python(code, *arguments, **environment):
    return finish(start_python(code, *arguments, **environment))


def learned(loss, parameters=1000):
    """What training returns for a run that reached this loss, for a formula that stands in for it."""
    losses = {"val_loss": loss, "initial_loss": 5.0, "frequency_loss": 3.3}
    result = {"status": "learned", **losses, "steps": 1, "seconds": 1.0, "parameters": parameters}
    return result, {"metrics": [{"step": 1, "train_loss": loss}], "blocks": []}

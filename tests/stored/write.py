"""Writes what a release stores: `python tests/stored/write.py FOLDER`, with that release installed.

FOLDER already holds the inputs, `book.txt` and `mine/`. Once its release is out, nothing in it may change.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kinds
import torch

import blocks

SMALL = "data.path=book.txt data.context=8 model.dim=8 model.heads=2 model.depth=2 trainer.max_steps=40"
COMMANDS = {
    "sweep": f"--config-dir mine experiment=train {SMALL} ordering=pre,leaky optim.lr=1e-2,3e-2 seed=0,1 "
    "optim.warmup_steps=5 optim.final_lr_fraction=0.5 trainer.checkpoint_seconds=0 hydra/launcher=basic out=sweep",
    "single": f"experiment=train {SMALL} ordering=pre optim.lr=3e-2 out=single",
    "toy": "ordering=sandwich norm=rms out=toy",
}
NAMED = [
    "experiment=toy",
    "experiment=benchmark",
    "experiment=benchmark benchmark=full",
    "experiment=papers data.path=book.txt",
    "experiment=train data.path=book.txt",
    "experiment=nanogpt data.path=book.txt",
    "experiment=ablation data.path=book.txt seed=2 ordering=pre norm=rms optim.lr=3e-3",
    "experiment=orderings data.path=book.txt seed=1 ordering=mix model.init=normal optim.lr=3e-4",
]
ADDNORM = [sys.executable, "-c", "from blocks.experiments.cli import main; main()"]


def write_modules(folder):
    torch.manual_seed(0)
    modules, x = kinds.format1(), torch.randn(2, 3, 8)
    with torch.no_grad():
        for parameter in torch.nn.ModuleList(modules.values()).parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        outputs = {name: kinds.output(module, x) for name, module in modules.items()}
    states = {name: module.state_dict() for name, module in modules.items()}
    torch.save(modules, folder / "pickles.pt")
    torch.save({"x": x, "outputs": outputs, "states": states}, folder / "states.pt")


class NormsAndFunction(torch.nn.Sequential):
    def forward(self, x):
        return blocks.post_norm_residual(x, self[0](x), None, None)


def write_traced(folder):
    """An FX graph names the functions that it calls, and passes their arguments by position."""
    torch.manual_seed(0)
    norms, x = torch.nn.Sequential(blocks.LayerNorm(8), blocks.RMSNorm((3, 8))), torch.randn(2, 3, 8)
    module = torch.fx.symbolic_trace(NormsAndFunction(norms))
    torch.save({"module": module, "x": x, "output": module(x).detach()}, folder / "traced.pt")


def addnorm(arguments, work):
    return subprocess.run([*ADDNORM, *arguments.split()], cwd=work, check=True, capture_output=True, text=True).stdout


def name_of_run(options, work):
    """Starts a command only to read the name that it gives its run."""
    out = Path(tempfile.mkdtemp(dir=work))
    process = subprocess.Popen([*ADDNORM, *options.split(), f"out={out}"], cwd=work, start_new_session=True)
    while not (markers := list(out.rglob(".run"))):
        assert process.poll() in (None, 0)
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return markers[0].read_text()


def cut_in_its_last_run(work):
    process = subprocess.Popen([*ADDNORM, *COMMANDS["sweep"].split()], cwd=work)
    while len(list(work.glob("sweep/*/.run"))) < 8:
        time.sleep(0.01)
    (last,) = (marker.parent for marker in work.glob("sweep/*/.run") if not marker.with_name("result.json").exists())
    while not (last / "last.ckpt").exists():
        time.sleep(0.01)
    time.sleep(0.3)
    process.kill()
    process.wait()
    assert not (last / "result.json").exists()
    return last


def write_runs(folder, work):
    shutil.copytree(folder, work, dirs_exist_ok=True)
    cut = cut_in_its_last_run(work)
    addnorm("experiment=report out=sweep", work)
    addnorm(COMMANDS["single"], work)
    addnorm(COMMANDS["toy"], work)
    for name in COMMANDS:
        shutil.copytree(work / name, folder / name, ignore=shutil.ignore_patterns("*.partial"))

    addnorm(COMMANDS["sweep"], work)
    (folder / "resumed").mkdir()
    for path in work / "sweep/runs.csv", work / "sweep/summary.csv", cut / "metrics.csv":
        shutil.copy(path, folder / "resumed")

    names = {options: name_of_run(options, work) for options in NAMED}
    (folder / "commands.json").write_text(json.dumps({"commands": COMMANDS, "names": names}, indent=1) + "\n")

    for path in folder.rglob("*"):
        if path.suffix in (".json", ".yaml", ".html"):  # Leaves out where this machine keeps things.
            text = path.read_text().replace(str(work), "/lab").replace(str(Path(blocks.__file__).parent), "/blocks")
            path.write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_runs(Path(sys.argv[1]), Path(work))
    write_modules(Path(sys.argv[1]))
    write_traced(Path(sys.argv[1]))

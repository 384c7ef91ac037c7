"""Writes what a release stores: `PYTHONPATH=tests python -m stored.write FOLDER`, with that release installed.

FOLDER already holds the text, `book.txt`. Once its release is out, nothing in it may change.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from blocks.experiments.trained import load_model
from helpers import run_name
from stored import kinds

import blocks

SMALL = "data.path=book.txt data.context=8 model.dim=8 model.heads=2 model.ff_dim=8 trainer.max_steps=40"
SMOOTH = "model.activation=gelu optim.warmup_steps=5"  # At a ReLU's kink, rounding can decide a gradient.
COMMANDS = {
    "compare": f"experiment=compare {SMALL} {SMOOTH} model.depth=1 compare.variants=[pre/rms,ihc/rms[streams=2]] "
    "optim.lr=4e-2 optim.design_lr_scale=0.5 compare.seeds=2 compare.pilot_seeds=1 trainer.checkpoint_seconds=0 "
    "hydra/launcher=basic out=compare",
    "single": f"experiment=train {SMALL} {SMOOTH} model.depth=2 ordering=attnres ordering.group=2 "
    "optim.lr=1e-2 out=single",
}
NAMED = [
    "experiment=benchmark",
    "experiment=benchmark benchmark=compiling",
    "experiment=deep data.path=book.txt ordering=ihc model.parameters=100000",
    "experiment=train data.path=book.txt architecture=huggingface ordering=ihc norm=dyt optim.name=muon",
]
ADDNORM = [sys.executable, "-c", "from blocks.experiments.cli import main; main()"]


def write_modules(build, x, path):
    """Each module as a pickle, a state dict and an FX graph, with its output and the weights that seed 0 gives it."""
    torch.manual_seed(0)
    modules, stored = build(), {}
    for name, module in modules.items():
        seeded = torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
        for parameter in module.parameters():
            parameter.detach().add_(0.3 * torch.randn_like(parameter))
        output = kinds.output(module, x).detach()
        stored[name] = {"module": module, "state": module.state_dict(), "seeded": seeded, "output": output}
        stored[name]["graph"] = torch.fx.symbolic_trace(module)
    torch.save({"x": x, "kinds": stored}, path)


def write_other_pickles(folder):
    model, ids = load_model(folder / "single")[0], torch.arange(8)[None]
    stored = {"model": model, "ids": ids, "logits": model(ids).detach()}
    decoder, x = kinds.format3()["decoder like Llama"].eval(), torch.randn(2, 3, 8)
    stored["decoding"] = {"decoder": decoder, "x": x, "cache": decoder.new_cache()}
    with torch.no_grad():
        decoder(x[:, :2], memory=x.cos(), cache=stored["decoding"]["cache"])
    stored["position"] = blocks.Position(1, 2, 0, [2, 3])
    stored["exports"] = {name: getattr(blocks, name) for name in blocks.__all__}
    torch.save(stored, folder / "others.pt")


def write_unfinished_modules(folder, x):
    """Modules that wait for something: to leave the meta device, to be filled, or to be scaled."""
    with torch.device("meta"):
        stored = {"meta": kinds.for_the_meta_device(), "unscaled stack": kinds.scaled_stack()}
        stored["unfilled"] = blocks.SublayerWrapper(8, kinds.Averaging, layer=0, sublayer=0)
    stored["unfilled"].to_empty(device="cpu")
    stored["unscaled wrapper"] = blocks.SublayerWrapper(8, "deepnorm", depth=6)
    stored["unscaled graph"] = torch.fx.symbolic_trace(stored["unscaled wrapper"])

    older, name = kinds.format4()["wrapper of three sublayers"], "wrapper of three sublayers"
    older.load_state_dict(
        torch.load(folder.with_name("format3") / "modules.pt", weights_only=False)["kinds"][name]["state"]
    )
    stored["older deepnorm"] = {"module": older, "state": older.state_dict(), "output": kinds.output(older, x).detach()}
    torch.save(stored, folder / "unfinished.pt")


def addnorm(arguments, work):
    subprocess.run([*ADDNORM, *arguments.split()], cwd=work, check=True, capture_output=True)


def cut_in_its_last_run(work):
    """Runs the comparison to its end, and then most of its last run again.

    The pilot chooses a rate at which rounding errors grow quickly, so only a few steps may be left to resume.
    """
    addnorm(COMMANDS["compare"], work)
    last = max(work.glob("compare/ihc-*/result.json"), key=lambda path: path.stat().st_mtime).parent
    (work / "resumed").mkdir()
    for path in *work.glob("compare/*.csv"), last / "metrics.csv":
        shutil.copy(path, work / "resumed")
    shutil.rmtree(last)

    process = subprocess.Popen([*ADDNORM, *COMMANDS["compare"].split()], cwd=work)
    while not (last / "last.ckpt").exists() or torch.load(last / "last.ckpt")["global_step"] < 32:
        time.sleep(0.005)
    process.kill()
    process.wait()
    assert not (last / "result.json").exists()


def write_runs(folder, work):
    shutil.copytree(folder, work, dirs_exist_ok=True)
    cut_in_its_last_run(work)
    addnorm("experiment=report out=compare", work)
    addnorm(COMMANDS["single"], work)
    large = "*.svg", "*.png", "*.pdf", "*.html"  # Every report draws them anew.
    for name in *COMMANDS, "resumed":
        shutil.copytree(work / name, folder / name, ignore=shutil.ignore_patterns("*.partial", *large))

    os.chdir(folder)
    names = {options: run_name(*options.split()) for options in NAMED}
    (folder / "commands.json").write_text(json.dumps({"commands": COMMANDS, "names": names}, indent=1) + "\n")

    installed = str(Path(blocks.__file__).parents[1])
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".yaml"):  # Leaves out where this machine keeps things.
            path.write_text(path.read_text().replace(str(work), "/lab").replace(installed, "/installed"))


if __name__ == "__main__":
    folder, x = Path(sys.argv[1]).absolute(), torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as work:
        write_runs(folder, Path(work))
    write_modules(kinds.format4, x, folder / "modules.pt")
    write_other_pickles(folder)
    write_unfinished_modules(folder, x)

"""The command where researchers run it: under Slurm, with Hydra's own settings, on several GPUs, in a pipe."""

import os
import re
import shlex
import signal
import subprocess
import time
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from blocks.experiments.training import hardware, loop
from helpers import ADDNORM, HERE, TINY, finish, read_result, run_addnorm, sampled, settings_for, start_python

SINGLE = ["experiment=train", *TINY, "out=run"]


def allocate(monkeypatch, tasks, **more):
    """What sbatch sets. srun adds SLURM_STEP_NUM_TASKS."""
    values = {"NTASKS": tasks, "JOB_NAME": "lab", "JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "NODEID": 0} | more
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize("command", [SINGLE, [*HERE, "seed=0,1"]], ids=["alone", "sweep"])
def test_one_device_in_an_allocation_of_four_tasks(addnorm, monkeypatch, command):
    allocate(monkeypatch, 4)
    assert re.search("collapsed|0 of 2", addnorm(*command).succeeded())


def test_srun_with_another_number_of_tasks_is_refused(addnorm, monkeypatch):
    allocate(monkeypatch, 4, STEP_NUM_TASKS=4)
    assert "srun started 4 tasks for trainer.devices=2" in addnorm(*SINGLE, "trainer.devices=2").refused()


@pytest.mark.rare
@pytest.mark.parametrize("srun", [False, True], ids=["one task", "srun"])
def test_two_devices_in_an_allocation_are_two_processes(tmp_path, monkeypatch, srun):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/spy.py").write_text(
        "import os, pathlib, torch\n"
        "class Norm(torch.nn.LayerNorm):\n"
        "    def forward(self, x):\n"
        "        pathlib.Path(f'{os.getpid()}.of{torch.distributed.get_world_size()}').touch()\n"
        "        return super().forward(x)\n"
    )
    command = [ADDNORM, "-cd", "mine", *SINGLE, "trainer.devices=2", "+norm._target_=spy.Norm", "+norm._partial_=true"]
    processes = []
    if srun:
        monkeypatch.setenv("MASTER_PORT", str(loop.LightningEnvironment().main_port))
    for rank in range(2 if srun else 1):
        allocate(monkeypatch, 1)
        if srun:
            allocate(monkeypatch, 2, STEP_NUM_TASKS=2, PROCID=rank, LOCALID=rank)
        processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
    for process in processes:
        finish(process)
    assert len(list(tmp_path.glob("*.of2"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, folders",
    [
        (["hydra.job.chdir=True"], "sweep/post-*"),
        (["hydra.job.chdir=True", "data.path=${hydra:runtime.cwd}/book.txt"], "sweep/post-*"),
        (["hydra.sweep.dir=there", "hydra.output_subdir=.hydra", "hydra/sweeper=basic"], "there/post-*"),
        (["hydra.sweep.subdir=${hydra.job.num}", "hydra.sweeper.max_batch_size=1"], "sweep/[01]"),
        (["hydra.sweep.subdir=${hydra.job.override_dirname}"], "sweep/*seed=[01]*"),
        (["hydra.sweep.subdir=${ordering.name}/${seed}"], "sweep/post/[01]"),
    ],
)
def test_a_sweep_with_hydras_own_settings(addnorm, tmp_path, options, folders):
    (tmp_path / "book.txt").write_text("some text to learn\n" * 20)
    command = [*HERE, "data.path=book.txt", "seed=0,1", *options]
    addnorm(*command).succeeded()
    first, second = sorted(tmp_path.glob(f"{folders}/result.json"))
    kept = first.read_bytes()
    second.unlink()
    assert "unfinished" not in addnorm(*command).succeeded()
    assert first.read_bytes() == kept
    assert list(pd.read_csv(tmp_path / folders.partition("/")[0] / "runs.csv").seed) == [0, 1]


def test_a_run_and_its_report_under_chdir(addnorm, tmp_path):
    (tmp_path / "book.txt").write_text("some text to learn\n" * 20)
    addnorm(*SINGLE, "hydra.job.chdir=True", "data.path=book.txt").succeeded()
    assert read_result("run")["data_path"] == "book.txt"
    output = addnorm("experiment=report", "out=run", "hydra.job.chdir=True", "hydra.run.dir=elsewhere").succeeded()
    assert "held-out data repeats" in output


def test_one_folder_for_two_runs_is_refused(addnorm, tmp_path):
    assert "two runs the folder" in addnorm(*HERE, "seed=0,1", "hydra.sweep.subdir=${ordering.name}").refused()
    assert not (tmp_path / "sweep").exists()


def test_another_sweeper_is_refused_in_one_line(addnorm, tmp_path):
    (tmp_path / "mine/hydra/sweeper").mkdir(parents=True)
    (tmp_path / "mine/hydra/sweeper/optuna.yaml").write_text("_target_: hydra_plugins.optuna.OptunaSweeper\n")
    (line,) = addnorm("-cd", "mine", *HERE, "seed=0,1", "hydra/sweeper=optuna").refused().splitlines()
    assert "hydra/sweeper=optuna is not supported" in line
    assert not (tmp_path / "sweep").exists()


def test_a_sweep_on_gpus_runs_one_job_for_each_card(addnorm, monkeypatch):
    from hydra_plugins.hydra_joblib_launcher import _core

    workers = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(_core, "Parallel", lambda n_jobs, **_: lambda jobs: workers.append(n_jobs) or [])
    for options in ["trainer.accelerator=cuda"], ["trainer.accelerator=cuda", "hydra.launcher.n_jobs=6"], []:
        addnorm("experiment=train", *TINY, "seed=0,1", *options)
    assert workers == [3, 6, -1]


@pytest.mark.rare
def test_workers_take_different_cards(tmp_path):
    code = """
    import pathlib, sys, time, torch
    from blocks.experiments.command import gpus
    torch.cuda.device_count = lambda: 2
    out = pathlib.Path(sys.argv[1])
    (out / f"{sys.argv[2]}.gpu").write_text(str({gpus.take(out), gpus.take(out)}))
    while len(list(out.glob("*.gpu"))) < 3:
        time.sleep(0.05)
    """
    for process in [start_python(code, tmp_path, worker) for worker in range(3)]:
        finish(process)
    assert sorted(path.read_text() for path in tmp_path.glob("*.gpu")) == ["{0}", "{0}", "{1}"]


def test_a_job_trains_on_the_card_it_took(addnorm, monkeypatch):
    devices = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(total_memory=10**9))
    monkeypatch.setattr("blocks.experiments.command.gpus._place", lambda out: (6, None))
    monkeypatch.setattr(loop.L, "Trainer", lambda **options: devices.append(options["devices"]))
    addnorm("-m", *HERE, "trainer.accelerator=cuda")
    assert devices == [[2]]


@pytest.mark.slow
@pytest.mark.figures
def test_a_model_too_large_fails_only_its_own_job(addnorm):
    assert "model.depth=2 and model.dim=400000" in addnorm(*HERE, "model.dim=16,400000").refused()
    assert list(pd.read_csv("sweep/runs.csv").status) == ["collapsed", "failed"]


@pytest.mark.parametrize(
    "own, file", [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_a_containers_memory_limit_counts(tmp_path, monkeypatch, own, file):
    for name, content in {"own": own, "memory.max": "max", file: "1000000"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "own")
    assert hardware.memory_bytes(settings_for("experiment=train").trainer, 0) == 1000000


def test_checking_a_grid_shows_progress(addnorm, monkeypatch):
    monkeypatch.setattr("blocks.experiments.command.grid.QUIET_SECONDS", 0)
    assert "Checking: 1/2" in addnorm(*HERE, "model.heads=4,3").refused()


def test_printed_commands_quote_a_path_once(addnorm, tmp_path):
    (tmp_path / "my book.txt").write_text("some text to learn\n" * 20)
    options = ["data.path=my book.txt", "ordering=post,pre", "optim.lr=3e-2", "trainer.max_steps=20"]
    commands = [line for line in addnorm(*HERE, *options).succeeded().splitlines() if line.startswith("  addnorm")]
    assert len(commands) == 2
    for command in commands:
        assert " 'data.path=my book.txt' " in command
        assert "data.path=my book.txt" in shlex.split(command)


def start(*arguments, **options):
    return subprocess.Popen(
        [ADDNORM, *arguments],
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell would ignore it.
        **options,
    )


@pytest.mark.slow
@pytest.mark.parametrize("moment", sampled(["lightning loads", "workers start"], "lightning loads"))
def test_ctrl_c_during_start_up_prints_no_traceback(tmp_path, moment):
    import psutil

    process = start(*SINGLE, *(["seed=0,1"] if moment == "workers start" else []), cwd=tmp_path)
    watched = psutil.Process(process.pid)
    reached = {
        "lightning loads": lambda: (tmp_path / "run/.run").exists(),
        "workers start": lambda: any("LokyProcess" in " ".join(child.cmdline()) for child in watched.children()),
    }[moment]
    while not reached():
        assert process.poll() is None
        time.sleep(0.005)
    time.sleep(0.1)
    os.killpg(process.pid, signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode in (130, -signal.SIGINT)
    assert "Traceback" not in errors
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", sampled([["--help"], [], SINGLE, [*HERE, "seed=0,1"]], []), ids=["help", "toy", "run", "sweep"]
)
def test_a_closed_pipe_ends_the_command_quietly(tmp_path, arguments):
    process = start(*arguments, cwd=tmp_path, stdout=subprocess.PIPE)
    process.stdout.close()
    assert not re.search("Traceback|Broken|Exception", process.stderr.read())
    assert process.wait() == 141
    assert all(read_result(path.parent).get("status") != "failed" for path in tmp_path.rglob("result.json"))
    assert (tmp_path / "sweep/report.html").exists() == ("out=sweep" in arguments)


@pytest.mark.rare
def test_two_devices_under_chdir(tmp_path):
    (tmp_path / "book.txt").write_text("some text to learn\n" * 20)
    run_addnorm(*SINGLE, "hydra.job.chdir=True", "data.path=book.txt", "trainer.devices=2", cwd=tmp_path).succeeded()
    assert read_result(tmp_path / "run")["steps"] == 6

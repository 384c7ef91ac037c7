"""The `addnorm` command: one Hydra app whose `task` key picks the experiment."""

import importlib
import io
import os
import shlex
import sys
import traceback
from concurrent.futures import BrokenExecutor
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from .command import arguments, search_path, user_code
from .command.invocation import Stop, invocation
from .command.reach import check_reach
from .command.reading import read_settings
from .errors import UserError
from .settings import TASK_MODULES


@hydra.main(config_path=None, config_name="config", version_base="1.3")
def run_task(config: DictConfig) -> None:
    """A single run. `command/sweep.py` takes over a sweep."""
    settings = read_settings(config)
    check_reach(config, GlobalHydra.instance().config_loader())
    task = importlib.import_module(TASK_MODULES[settings.task], __package__)
    with user_code.exit_as_error():  # The folder is Hydra's, which DDP ranks agree on.
        task.run(settings, Path(HydraConfig.get().runtime.output_dir))


def main() -> None:
    invocation.arguments, invocation.out = sys.argv[1:], None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may lack a letter of a name.
    try:
        _run()
    except BrokenPipeError:  # The reader has gone, as `head` does. Python would complain again as it exits.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(141)
    except (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        sys.exit(f"addnorm: {_brief(error)}")
    except BaseException as error:
        if _comes_from_an_interrupt(error):
            print(f"\nInterrupted. {_how_to_continue()}", file=sys.stderr)
            sys.exit(130)
        if isinstance(error, BrokenExecutor) or type(error).__module__.startswith("submitit"):
            sys.exit(f"addnorm: a job was lost: {str(error).strip().splitlines()[0]}\n{_how_to_continue()}")
        if isinstance(error, Exception) and _comes_from_hydra(error):
            sys.exit(f"addnorm: Hydra cannot use the settings {shlex.join(invocation.arguments)}: {_brief(error)}")
        raise
    finally:
        invocation.arguments = []


def _run() -> None:
    prepared = arguments.prepare(sys.argv[1:])
    if prepared.config_dir:
        arguments.make_importable(prepared.config_dir)
    search_path.arrange(prepared)
    sys.argv[1:] = prepared.words
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then hands errors to us instead of printing tracebacks.
    try:
        run_task()
    except Stop as stop:
        raise stop.args[0] from None
    finally:
        sys.stdout.flush()  # So that a closed pipe shows here.


def _comes_from_an_interrupt(error: BaseException | None) -> bool:
    """A library that is interrupted while it loads may raise an error of its own."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__ or error.__context__
    return error is not None


def _comes_from_hydra(error: Exception) -> bool:
    """As it composes a config, it meets some values of the wrong type with a plain ValueError or assertion."""
    frames = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    is_composing = any(path.name == "config_loader_impl.py" for path in frames)
    return is_composing and bool({"hydra", "omegaconf"} & set(frames[-1].parts))


def _how_to_continue() -> str:
    return f"To continue:\n  {shlex.join(invocation.command())}" if invocation.out else "Run the command again."


def _brief(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}. Options are written key=value; quote a value with special characters."
    cause = error.__cause__
    detail = f" {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return str(error).split("\nConfig search path:")[0].split("\n    full_key")[0].strip() + detail

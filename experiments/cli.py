"""The `addnorm` command: one Hydra app whose `task` key picks the experiment."""

import argparse
import importlib
import os
import shlex
import sys
from concurrent.futures import BrokenExecutor
from importlib import resources
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from .command.identity import run_name
from .command.invocation import Stop, invocation
from .command.settings import read_settings
from .errors import UserError

TASK_MODULES = {
    "toy": ".toy",
    "train": ".command.job",
    "papers": ".papers",
    "report": ".report.publish",
    "benchmark": ".benchmark.summary",
}


@hydra.main(config_path=str(resources.files("blocks.configs")), config_name="config", version_base="1.3")
def run_task(config: DictConfig) -> None:
    settings = read_settings(config)
    # Imported on demand: Lightning alone takes seconds. The folder is Hydra's, which DDP ranks agree on.
    task = importlib.import_module(TASK_MODULES[settings.task], __package__)
    task.run(settings, Path(HydraConfig.get().runtime.output_dir))


def main() -> None:
    invocation.arguments = sys.argv[1:]
    sys.argv[1:] = [_quote_paths(argument) for argument in sys.argv[1:]]
    if any(map(_is_sweep, sys.argv[1:])) and not {"-m", "--multirun", "-h", "--help"} & set(sys.argv):
        sys.argv.insert(1, "--multirun")
    _make_config_dir_importable()
    OmegaConf.register_new_resolver("run_name", run_name, replace=True)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then hands errors to us instead of printing tracebacks.
    try:
        try:
            run_task()
        except Stop as stop:
            raise stop.args[0] from None
        finally:
            invocation.cleanup.close()
    except (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError) as error:
        sys.exit(f"addnorm: {_brief(error)}")
    except RuntimeError as error:
        if not (isinstance(error, BrokenExecutor) or type(error).__module__.startswith("submitit")):
            raise
        sys.exit(f"addnorm: a job was lost: {str(error).strip().splitlines()[0]}\n{_how_to_continue()}")
    except KeyboardInterrupt:
        print(f"\nInterrupted. {_how_to_continue()}", file=sys.stderr)
        sys.exit(130)


def _how_to_continue() -> str:
    return f"To continue:\n  {shlex.join(invocation.command())}" if invocation.out else "Run the command again."


def _brief(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}. Options are written key=value; quote a value with special characters."
    cause = error.__cause__
    detail = f" {str(cause).splitlines()[0]}" if isinstance(cause, OmegaConfBaseException) else ""
    return str(error).split("\nConfig search path:")[0].split("\n    full_key")[0].strip() + detail


def _quote_paths(argument: str) -> str:
    """Hydra's grammar rejects accents and brackets, and would read out=1e-3 as a number."""
    key, equals, value = argument.partition("=")
    if not equals or key.lstrip("+") not in ("data.path", "out") or value.startswith(("'", '"')) or value == "null":
        return argument
    paths = [value] if key.endswith("out") or os.path.exists(os.path.expanduser(value)) else value.split(",")
    return f"{key}=" + ",".join(QuotedString(os.path.expanduser(path), Quote.single).with_quotes() for path in paths)


def _is_sweep(argument: str) -> bool:
    if "=" not in argument or argument.startswith("-"):
        return False
    try:
        return OverridesParser.create().parse_overrides([argument])[0].is_sweep_override()
    except OverrideParseException:
        return False  # Hydra meets it again, and `_brief` words it.


def _make_config_dir_importable() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c")  # Or argparse would take -c for -cd.
    known, others = parser.parse_known_args()
    if known.config_dir:
        folder = os.path.abspath(known.config_dir)
        flags = ["--config-dir", folder]
        if known.cfg:
            flags += ["--cfg", known.cfg]
        sys.argv[1:] = [*flags, *others]  # Hydra takes no flag between two overrides.
        sys.path.append(folder)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))

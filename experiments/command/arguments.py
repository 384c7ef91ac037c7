"""Turns the command line as people type it into what Hydra takes, and back."""

import argparse
import functools
import os
import re
import sys
from dataclasses import dataclass

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from ..errors import UserError
from ..settings import USER_GROUPS
from .variant_lists import items

PATH_KEYS = ("data.path", "data.val_path", "report.runs", "out")
VARIANT_KEYS = ("compare.variants", "report.baseline")

# Hydra's flags that begin with -c. argparse would take one that it does not know for another.
FLAGS = [("--config-dir", "-cd"), ("--config-path", "-cp"), ("--config-name", "-cn"), ("--cfg", "-c")]


@dataclass(frozen=True)
class Arguments:
    words: list[str]
    """The flags and overrides for Hydra."""
    config_dir: str | None
    config_path: str | None
    config_name: str | None
    search_path: list[str] | None
    """The value of hydra.searchpath, if it was typed."""


def prepare(typed: list[str]) -> Arguments:
    parser = argparse.ArgumentParser(add_help=False)
    for names in FLAGS:
        parser.add_argument(*names)
    known, others = parser.parse_known_args([quoted(argument) for argument in typed])
    for group, values in re.findall(rf"(?m)^\+*({'|'.join(USER_GROUPS)})=\[(.*)\]$", "\n".join(others)):
        raise UserError(f"{group} takes one name for each run. To sweep it, leave out the brackets: {group}={values}")
    if any(re.match(r"\+*report\.columns=\w+:", argument) for argument in others):
        raise UserError("report.columns needs its braces. Quote it, or the shell takes them: 'report.columns={...}'.")
    overrides = [override for argument in others if (override := _parse(argument))]
    config_dir = os.path.abspath(known.config_dir) if known.config_dir else None

    flags = []  # Hydra takes no flag between two overrides.
    sweeps = any(override.is_sweep_override() for override in overrides)
    if sweeps and not known.cfg and not {"-m", "--multirun", "-h", "--help"} & set(others):
        flags.append("--multirun")
    known.config_dir = config_dir
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in vars(known).items() if value]
    search_path = None
    for override in overrides:
        if override.get_key_element() == "hydra.searchpath":
            if not isinstance(places := override.value(), list):
                raise UserError(f"hydra.searchpath takes a list, such as [file://mine], got {places}.")
            search_path = [str(place) for place in places]
    swept = {override.key_or_group for override in overrides if override.is_sweep_override()}
    if any(override.key_or_group == "compare.variants" and override.value() for override in overrides):
        swept |= {"ordering", "norm"}
    words = [*flags, *(_for_each_job(argument, swept) for argument in others)]
    return Arguments(words, config_dir, known.config_path, known.config_name, search_path)


def _for_each_job(argument: str, swept: set[str]) -> str:
    """In `ordering=pre,leaky ordering.a=2`, Hydra would set `a` before any ordering is chosen. A sweep waits."""
    override = _parse(argument)
    if not override or override.is_sweep_override() or override.is_delete():
        return argument
    group, dot, _ = override.key_or_group.partition(".")
    if dot and group in swept:
        return f"{override.get_key_element()}=choice({override.get_value_element_as_str()})"
    return argument


def make_importable(folder: str) -> None:
    """For this process and for the jobs that it starts."""
    sys.path.append(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))


def quoted(argument: str) -> str:
    """Hydra's grammar rejects accents and brackets, and would read out=1e-3 as a number."""
    key, equals, value = argument.partition("=")
    if key.lstrip("+") in VARIANT_KEYS and value.startswith("[") and value.endswith("]"):
        names = [name if name.startswith(("'", '"')) else as_string(name) for name in items(value[1:-1])]
        return f"{key}=[{','.join(names)}]"
    if key.lstrip("+") == "report.baseline" and value != "null" and not value.startswith(("'", '"')):
        return f"{key}={as_string(value)}"
    if not equals or key.lstrip("+") not in PATH_KEYS or value.startswith(("'", '"')) or value == "null":
        return argument
    paths = [value] if key.endswith("out") or os.path.exists(os.path.expanduser(value)) else value.split(",")
    return f"{key}=" + ",".join(as_string(os.path.expanduser(path)) for path in paths)


@functools.cache
def unquoted(argument: str) -> str:
    """A path as one would type it, since the shell's quotes and `quoted` are enough."""
    override = _parse(argument)
    plain = f"{override.get_key_element()}={override.value()}" if override else argument
    return plain if quoted(plain) == argument else argument


def as_string(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _parse(argument: str) -> Override | None:
    if "=" not in argument or argument.startswith("-"):
        return None
    try:
        return OverridesParser.create().parse_overrides([argument])[0]
    except HydraException:
        return None  # Hydra meets it again, and the command words the error.

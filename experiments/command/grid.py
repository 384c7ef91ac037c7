"""Expands a sweep's arguments into jobs, and composes and checks each before any starts."""

import itertools
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from pydantic import ValidationError

from ..display import progress
from ..errors import UserError
from ..settings import USER_GROUPS, Settings, TrainSettings
from ..store import names, ownership
from .arguments import as_string
from .identity import identity
from .reading import read_settings
from .variant_lists import Entry, read_entry

MOST_JOBS, QUIET_SECONDS = 100_000, 2
# Composing takes Hydra 0.2 s, so jobs that differ in only these keys share one composition.
QUICK_KEYS = ("seed", "optim.lr")
MAY_FOLLOW_QUICK_KEYS = re.compile(r"\$\{[^}]*(seed|optim|lr|:)")  # An interpolation of one, or any resolver.
KEPT_COMPOSITIONS = 256
ONE_VALUE = ("compare.", "report.across")

Choices = dict[str, str]
"""A job's overrides: each value as Hydra would read it, by key."""


@dataclass(frozen=True)
class Job:
    choices: Choices
    overrides: list[str]
    settings: Settings
    identity: dict[str, Any]
    name: str
    folder: Path

    @property
    def training(self) -> TrainSettings:
        assert isinstance(self.settings, TrainSettings)
        return self.settings


@dataclass
class Composition:
    config: DictConfig
    settings: Settings | None = None
    """Set if the jobs with other seeds and rates may copy them."""


def expand(arguments: list[str], loader: ConfigLoader) -> list[Choices]:
    """Every combination. A later argument replaces an earlier one for the same key."""
    overrides = OverridesParser.create(loader).parse_overrides(arguments)
    axes = {override.get_key_element(): _values(override) for override in overrides}
    if math.prod(map(len, axes.values())) > MOST_JOBS:
        sizes = " x ".join(key for key, values in axes.items() if len(values) > 1)
        raise UserError(f"the grid {sizes} has more than {MOST_JOBS:,} jobs, which is the limit.")
    if swept := [key for key, values in axes.items() if key.lstrip("+").startswith(ONE_VALUE) and len(values) > 1]:
        raise UserError(f"{swept[0]} applies to the whole comparison, so it takes one value. Write a list as [a,b].")
    if len(axes.get("model.dim", [])) > 1 and set(axes.get("model.parameters", ["null"])) != {"null"}:
        raise UserError("model.parameters decides the width, so model.dim cannot be swept with it.")
    if empty := [key for key, values in axes.items() if not values]:
        raise UserError(f"{empty[0]} is swept over no values.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} is no list of values. Write them out, with commas.")
    return list(itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1))


class Composer:
    """Makes each job once, and numbers the jobs in that order."""

    def __init__(self, config: DictConfig, loader: ConfigLoader) -> None:
        self.config, self.loader, self.out = config, loader, Path(config.hydra.sweep.dir)
        unresolved: Any = OmegaConf.to_container(config.hydra.sweep)
        self.subdir_pattern = str(unresolved["subdir"])
        self.jobs: dict[str, Job] = {}
        self._folders: set[Path] = set()
        self._composed: dict[tuple[Any, ...], Composition] = {}
        self._applied: set[str] = set()
        self._dropped: set[str] = set()
        self.by_entry: dict[str, list[Job]] = {}
        """The jobs of each entry of `compare.variants`."""
        self.has_usual_norms = False
        """Whether the grid's norms are only an experiment's default, which nobody chose for this architecture."""

    @property
    def entries(self) -> list[Entry]:
        listed = OmegaConf.select(self.config, "compare.variants")
        if not listed:
            return []
        return [read_entry(str(text)) for text in (listed if OmegaConf.is_list(listed) else [listed])]

    def check(self, grid: list[Choices]) -> list[Job]:
        """The grid's distinct jobs, in its order."""
        grid = [self._without_usual_norm(choices) for choices in grid]
        by_entry = {entry.text: self._grid_of(entry, grid) for entry in self.entries}
        grid = list(itertools.chain.from_iterable(by_entry.values())) or grid
        if len(grid) > MOST_JOBS:
            raise UserError(f"with compare.variants, the grid has more than {MOST_JOBS:,} jobs, which is the limit.")
        print(f"Checking {len(grid)} combinations of settings...", file=sys.stderr)
        alike: dict[tuple[Any, ...], list[Choices]] = {}
        for choices in grid:
            alike.setdefault(_slow(choices), []).append(choices)
        ordered = list(itertools.chain.from_iterable(alike.values()))
        jobs = {
            tuple(choices.items()): self.job(choices) for choices in progress("Checking", ordered, delay=QUIET_SECONDS)
        }
        if unused := self._dropped - self._applied:
            raise UserError(f"{min(unused).lstrip('+')} is an argument of none of the choices in this sweep.")
        self.by_entry = {text: [jobs[tuple(choices.items())] for choices in own] for text, own in by_entry.items()}
        in_order = [jobs[tuple(choices.items())] for choices in grid]
        return list({job.name: job for job in in_order}.values())

    def job(self, choices: Choices) -> Job:
        choices = self._applicable(choices)
        config, settings = None, self._from_a_sibling(choices)
        if settings is None:
            config, settings = self._read(choices)
        known = identity(settings)  # Also reads the data and imports the user's code.
        name = names.run_name(known)
        if name not in self.jobs:
            overrides, subdir = _as_overrides(choices), name if config is None else str(config.hydra.sweep.subdir)
            if subdir != name:  # The user's own pattern, which may count jobs that are not launched again.
                overrides.append(f"hydra.sweep.subdir={as_string(subdir)}")
            self.jobs[name] = Job(choices, overrides, settings, known, name, self.out / subdir)
            self._check_folder(self.jobs[name])
        return self.jobs[name]

    def _read(self, choices: Choices) -> tuple[DictConfig, Settings]:
        composition = self._compose(choices)
        config = composition.config
        with open_dict(config.hydra), read_write(config.hydra):
            config.hydra.job.id = config.hydra.job.num = len(self.jobs)
            config.hydra.runtime.output_dir = str(self.out.absolute())
        HydraConfig.instance().set_config(config)  # For values that use `${hydra:...}`.
        settings = read_settings(config)
        values: Any = OmegaConf.to_container(config)
        own = [value for key, value in values.items() if key not in ("hydra", "out")]
        if self.subdir_pattern == "${run_name:}" and not MAY_FOLLOW_QUICK_KEYS.search(str(own)):
            composition.settings = settings
        return config, settings

    def _from_a_sibling(self, choices: Choices) -> Settings | None:
        """The settings of a job that differs from a checked one in only its seed and rate, without Hydra."""
        composition = self._composed.get(_slow(choices))
        if composition is None or (sibling := composition.settings) is None:
            return None
        values = sibling.model_dump()
        if "seed" in choices:
            values["seed"] = choices["seed"]
        if "optim.lr" in choices:
            values["optim"]["lr"] = choices["optim.lr"]
        try:
            return type(sibling).model_validate(values)
        except ValidationError:  # No plain number, so Hydra has to read it.
            return None

    def _grid_of(self, entry: Entry, grid: list[Choices]) -> list[Choices]:
        """The grid, with the entry's ordering, norm and options in the place of its own."""
        found = {}
        for choices in grid:
            choices = changed(choices, entry.groups)
            options = {self._option_key(entry, name, choices): value for name, value in entry.options.items()}
            choices = changed(choices, options)
            found[frozenset(choices.items())] = choices
        return list(found.values())

    def _option_key(self, entry: Entry, name: str, choices: Choices) -> str:
        config = self._bare({key: choices[key] for key in ("ordering", "norm") if key in choices})
        known = [f"{group}.{own}" for group in ("ordering", "norm") for own in config[group] if own != "name"]
        keys = [key for key in known if name in (key, key.partition(".")[2])]
        if len(keys) > 1:
            raise UserError(f"in compare.variants, {entry.text} has two options {name}. Write {' or '.join(keys)}.")
        if not keys:
            options = ", ".join(key for key in known if "._" not in key) or "none"
            raise UserError(f"in compare.variants, {entry.text} has no option {name}. It has {options}.")
        return keys[0]

    def _bare(self, choices: Choices) -> DictConfig:
        return (self._composed.get(_slow(choices)) or self._compose(choices)).config

    def _without_usual_norm(self, choices: Choices) -> Choices:
        if not (self.has_usual_norms and ("architecture" in choices or self.config.get("architecture"))):
            return choices
        groups = {key: value for key, value in choices.items() if key in ("experiment", "architecture")}
        if self._bare(groups).norm.name != "own":
            return choices
        return {key: value for key, value in choices.items() if key != "norm"}

    def _applicable(self, choices: Choices) -> Choices:
        """An argument, such as `ordering.a`, applies to the choices that have it. An added one, to the user's own."""
        arguments = [key for key in choices if key.lstrip("+").partition(".")[0] in USER_GROUPS and "." in key]
        if not arguments:
            return choices
        others = {key: value for key, value in choices.items() if key not in arguments}
        bare = self._bare(others)
        kept = dict(choices)
        for key in arguments:
            group, name = key.lstrip("+").split(".")[:2]
            own = set(bare.get(group) or [])
            has_target = "_target_" in own or any(other.endswith(f"{group}._target_") for other in arguments)
            if name in own or (key.startswith("+") and has_target):
                self._applied.add(key)
            else:
                del kept[key]
                self._dropped.add(key)
        return kept

    def _compose(self, choices: Choices) -> Composition:
        if len(self._composed) == KEPT_COMPOSITIONS:
            self._composed.clear()
        self._composed[_slow(choices)] = Composition(self.loader.load_sweep_config(self.config, _as_overrides(choices)))
        return self._composed[_slow(choices)]

    def _check_folder(self, job: Job) -> None:
        if job.folder in self._folders:
            raise UserError(f"hydra.sweep.subdir gives two runs the folder {job.folder}. Add ${{run_name:}} to it.")
        self._folders.add(job.folder)
        if job.settings.task in ownership.TASK_FILES:
            ownership.check_run_folder(job.folder, job.name, job.settings.model_dump(mode="json"))


def changed(choices: Choices, changes: Choices) -> Choices:
    return {key: value for key, value in choices.items() if key.lstrip("+") not in changes} | changes


def _slow(choices: Choices) -> tuple[Any, ...]:
    return tuple((key, None if key in QUICK_KEYS else value) for key, value in choices.items())


def _as_overrides(choices: Choices) -> list[str]:
    return [f"{key}={value}" for key, value in choices.items()]

"""Expands a sweep's arguments into jobs. Each variant is composed once, and each run's settings are checked once."""

import functools
import itertools
import math
import sys
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from ..display import progress
from ..errors import UserError
from ..settings import USER_GROUPS
from ..store import ownership
from .job import Choices, Job
from .reach import check_reach
from .reading import read_settings
from .variant_lists import Entry, read_entry

MOST_JOBS, QUIET_SECONDS = 100_000, 2
OF_A_RUN = ("seed", "optim.lr", "trainer.time_budget", "trainer.timed_steps")
"""Composing takes Hydra 0.2 s, so these keys are set in a variant's config. Its interpolations still follow them."""
ONE_VALUE = ("compare.", "report.across")
RUN_NAME = "${run_name:}"
"""In `hydra.sweep.subdir`. A run's folder then keeps its name when the grid around it changes."""
NAME_TO_COME = "<the run's name>"


def expand(arguments: list[str], loader: ConfigLoader) -> list[Choices]:
    """Every combination. A later argument replaces an earlier one for the same key."""
    overrides = OverridesParser.create(loader).parse_overrides(arguments)
    axes = {override.get_key_element(): _values(override) for override in overrides}
    _check_size(math.prod(map(len, axes.values())), " x ".join(key for key, own in axes.items() if len(own) > 1))
    if swept := [key for key, values in axes.items() if key.lstrip("+").startswith(ONE_VALUE) and len(values) > 1]:
        raise UserError(f"{swept[0]} applies to the whole comparison, so it takes one value. Write a list as [a,b].")
    if len(axes.get("model.dim", [])) > 1 and set(axes.get("model.parameters", ["null"])) != {"null"}:
        raise UserError("model.parameters decides the width, so model.dim cannot be swept with it.")
    if empty := [key for key, values in axes.items() if not values]:
        raise UserError(f"{empty[0]} is swept over no values.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _check_size(jobs: int, what: str) -> None:
    if jobs > MOST_JOBS:
        raise UserError(f"the grid {what} has more than {MOST_JOBS:,} jobs, which is the limit.")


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
        listed = OmegaConf.select(config, "compare.variants") or []
        self.entries = [read_entry(str(text)) for text in ([listed] if isinstance(listed, str) else listed)]
        self.by_entry: dict[str, Job] = {}
        """The first job of each entry of `compare.variants`."""
        self._jobs: dict[str, Job] = {}
        self._folders: set[Path] = set()
        self._is_applied: dict[str, bool] = {}
        OmegaConf.register_new_resolver("run_name", lambda: NAME_TO_COME, replace=True)
        self._compose = functools.lru_cache(256)(self._composed)

    def check(self, grid: list[Choices], has_usual_norms: bool) -> list[Job]:
        """The grid's distinct jobs, in its order. Usual norms are an experiment's default, which nobody chose."""
        grid = [self._without_usual_norm(choices) for choices in grid] if has_usual_norms else grid
        by_entry = {entry.text: self._grid_of(entry, grid) for entry in self.entries}
        grid = list(itertools.chain.from_iterable(by_entry.values())) or grid
        _check_size(len(grid), "of compare.variants")
        print(f"Checking {len(grid)} combinations of settings...", file=sys.stderr)
        variants = {own: place for place, own in enumerate(dict.fromkeys(map(self._shared, grid)))}
        jobs = {}
        with progress("Checking", total=len(grid), delay=QUIET_SECONDS) as bar:
            for choices in sorted(grid, key=lambda choices: variants[self._shared(choices)]):
                jobs[tuple(choices.items())] = self.job(choices)
                bar.update()
        if unused := [key for key, is_applied in self._is_applied.items() if not is_applied]:
            raise UserError(f"{unused[0].lstrip('+')} is an argument of none of the choices in this sweep.")
        self.by_entry = {text: jobs[tuple(own[0].items())] for text, own in by_entry.items()}
        return list({job.name: job for job in (jobs[tuple(choices.items())] for choices in grid)}.values())

    def job(self, choices: Choices) -> Job:
        choices = self._applicable(choices)
        config = self._compose(self._shared(choices))
        with open_dict(config), read_write(config.hydra):
            config.hydra.job.id = config.hydra.job.num = len(self._jobs)
            for key, value in choices.items():
                if key.lstrip("+") in OF_A_RUN:
                    OmegaConf.update(config, key.lstrip("+"), _parsed(value))
        HydraConfig.instance().set_config(config)  # For values that use `${hydra:...}`.
        settings = read_settings(config)
        check_reach(config, self.loader)
        job = Job.of(settings, self.out, choices)  # This also reads the data and imports the user's code.
        if job.name not in self._jobs:
            job.folder = self.out / str(config.hydra.sweep.subdir).replace(NAME_TO_COME, job.name)
            if job.folder in self._folders:
                raise UserError(f"hydra.sweep.subdir gives two runs the folder {job.folder}. Add {RUN_NAME} to it.")
            self._folders.add(job.folder)
            ownership.check_run_folder(job.folder, job.name, job.settings.model_dump(mode="json"))
        return self._jobs.setdefault(job.name, job)

    def _shared(self, choices: Choices) -> tuple[tuple[str, str | None], ...]:
        """What a job shares with the other runs of its variant. A user's pattern of folders may spell out any key."""
        own = OF_A_RUN if self.subdir_pattern == RUN_NAME else ()
        return tuple((key, None if key.lstrip("+") in own else value) for key, value in choices.items())

    def _composed(self, shared: tuple[tuple[str, str | None], ...]) -> DictConfig:
        overrides = [f"{key}={value}" for key, value in shared if value is not None]
        config = self.loader.load_sweep_config(self.config, overrides)
        with open_dict(config.hydra), read_write(config.hydra):
            config.hydra.runtime.output_dir = str(self.out.absolute())
        return config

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
        config = self._groups(choices)
        known = [f"{group}.{own}" for group in ("ordering", "norm") for own in config[group] if own != "name"]
        keys = [key for key in known if name in (key, key.partition(".")[2])]
        if len(keys) > 1:
            raise UserError(f"in compare.variants, {entry.text} has two options {name}. Write {' or '.join(keys)}.")
        if not keys:
            options = ", ".join(key for key in known if "._" not in key) or "none"
            raise UserError(f"in compare.variants, {entry.text} has no option {name}. It has {options}.")
        return keys[0]

    def _groups(self, choices: Choices) -> DictConfig:
        """The config without the arguments of its ordering, norm and architecture, which shows those that they have."""
        return self._compose(self._shared({key: own for key, own in choices.items() if not _is_an_argument(key)}))

    def _without_usual_norm(self, choices: Choices) -> Choices:
        without = {key: value for key, value in choices.items() if key != "norm"}
        has_an_architecture = "architecture" in choices or self.config.get("architecture")
        return without if has_an_architecture and self._groups(without).norm.name == "own" else choices

    def _applicable(self, choices: Choices) -> Choices:
        """An argument, such as `ordering.a`, applies to the choices that have it. An added one, to the user's own."""
        kept = dict(choices)
        for key in filter(_is_an_argument, choices):
            group, name = key.lstrip("+").split(".")[:2]
            own = set(self._groups(choices).get(group) or [])
            has_target = "_target_" in own or any(other.endswith(f"{group}._target_") for other in choices)
            if not (name in own or (key.startswith("+") and has_target)):
                del kept[key]
            self._is_applied[key] = self._is_applied.get(key, False) or key in kept
        return kept


def changed(choices: Choices, changes: Choices) -> Choices:
    replaced = {key.lstrip("+") for key in changes}
    return {key: value for key, value in choices.items() if key.lstrip("+") not in replaced} | changes


def _is_an_argument(key: str) -> bool:
    return "." in key and key.lstrip("+").partition(".")[0] in USER_GROUPS


@functools.cache
def _parsed(value: str) -> Any:
    return OverridesParser.create().parse_overrides([f"key={value}"])[0].value()

"""Spares Hydra the work that it repeats for every job, which was over half the time of the lab's tests.

Each shortcut gives what Hydra would have computed. Tests that start the real command run without them.
"""

import dataclasses
import functools
import io
import pickle
from pathlib import Path

from helpers import ROOT
from hydra._internal import defaults_list
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf, grammar_parser


def take(patched):
    parse_files_once(patched)
    merge_files_once(patched)
    copy_quickly(patched)
    patched.setattr("omegaconf.base.parse", functools.cache(grammar_parser.parse))


def parse_files_once(patched):
    load = OmegaConf.load

    @functools.cache
    def parsed(text, name):
        stream = io.StringIO(text)
        stream.name = name  # For the parser's errors.
        return pickle.dumps(load(stream))

    def load_once(file):
        return pickle.loads(parsed(file.read(), getattr(file, "name", ""))) if hasattr(file, "read") else load(file)

    patched.setattr(OmegaConf, "load", staticmethod(load_once))


def merge_files_once(patched):
    """A job's choices of groups decide its files. A test's own folder may change, so it gets no shortcut."""
    find, merge = defaults_list.create_defaults_list, ConfigLoaderImpl._compose_config_from_defaults_list
    found, merged = {}, {}

    def find_once(repo, config_name, overrides_list, **flags):
        sources = [(source.scheme(), source.path) for source in repo.get_sources()]
        if any(scheme == "file" and not Path(path).is_relative_to(ROOT) for scheme, path in sources):
            return find(repo, config_name, overrides_list, **flags)
        values = defaults_list.Overrides(repo, overrides_list).config_overrides
        choices = [override for override in overrides_list if not any(override is own for own in values)]
        key = config_name, *sources, *flags.items(), *(override.input_line for override in choices)
        if key not in found:
            found[key] = find(repo, config_name, choices, **flags)
            merged[id(found[key].defaults)] = None
        return dataclasses.replace(found[key], config_overrides=values)

    def merge_once(loader, defaults, repo):
        if id(defaults) not in merged:
            return merge(loader, defaults, repo)
        merged[id(defaults)] = merged[id(defaults)] or pickle.dumps(merge(loader, defaults, repo))
        return pickle.loads(merged[id(defaults)])

    patched.setattr("hydra._internal.config_loader_impl.create_defaults_list", find_once)
    patched.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge_once)


def copy_quickly(patched):
    deepcopy = DictConfig.__deepcopy__

    def through_pickle(config, memo):
        try:
            return pickle.loads(pickle.dumps(config)) if config._get_parent() is None else deepcopy(config, memo)
        except pickle.PicklingError:  # Hydra has imported a launcher's options anew.
            return deepcopy(config, memo)

    patched.setattr(DictConfig, "__deepcopy__", through_pickle)
    patched.setattr(ConfigStore, "__deepcopy__", lambda store, memo: store, raising=False)  # Composing only reads it.

"""Spares Hydra the work that it repeats for every job, which was over half the time of the lab's tests.

Each shortcut gives what Hydra would have computed. Tests that start the real command run without them.
"""

import functools
import io
import pickle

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
    compose, merged = ConfigLoaderImpl._compose_config_from_defaults_list, {}
    choices = defaults_list._create_interpolation_map

    def compose_once(loader, defaults, repo):
        loaded = [repo.load_config(default.config_path) for default in defaults]
        key = tuple(
            (own.config_path, own.package, own.primary, file.provider, str(file.config))
            for own, file in zip(defaults, loaded, strict=True)
        )
        if key not in merged:
            merged[key] = pickle.dumps(compose(loader, defaults, repo))
        return pickle.loads(merged[key])

    def choices_if_needed(overrides, defaults, self_added):
        return choices(overrides, defaults, self_added) if any(own.is_interpolation() for own in defaults) else None

    patched.setattr(ConfigLoaderImpl, "_compose_config_from_defaults_list", compose_once)
    patched.setattr(defaults_list, "_create_interpolation_map", choices_if_needed)


def copy_quickly(patched):
    deepcopy = DictConfig.__deepcopy__

    def through_pickle(config, memo):
        return pickle.loads(pickle.dumps(config)) if config._get_parent() is None else deepcopy(config, memo)

    patched.setattr(DictConfig, "__deepcopy__", through_pickle)
    patched.setattr(ConfigStore, "__deepcopy__", lambda store, memo: store, raising=False)  # Composing only reads it.

"""Has Hydra look in the user's folders before ours, so that a file of ours never hides one of theirs."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from ..errors import UserError
from .arguments import Arguments

_places: list[str] = []


class OursLast(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        while _places:  # They are for this command only, and a plugin stays registered.
            search_path.append("addnorm", _places.pop(0))


def arrange(arguments: Arguments) -> None:
    """Hydra lists the user's folders once more after ours, which changes nothing."""
    folders = list(filter(None, [arguments.config_path, arguments.config_dir]))
    name = (arguments.config_name or "config").removesuffix(".yaml")
    main = next((file for folder in folders if (file := Path(folder, f"{name}.yaml")).is_file()), None)
    if main and not (arguments.config_name or arguments.config_path):
        raise UserError(f"{main} would replace our main config. Rename it, or add --config-name config to use it.")
    further = arguments.search_path
    if further is None and main:
        setup_globals()  # Hydra's resolvers, which the path may use.
        further = OmegaConf.select(OmegaConf.load(main), "hydra.searchpath")
    _places[:] = [*(f"file://{folder}" for folder in folders), *(further or []), "pkg://blocks.configs"]
    Plugins.instance().register(OursLast)

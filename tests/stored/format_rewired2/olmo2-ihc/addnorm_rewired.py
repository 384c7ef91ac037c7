"""This model was rewired with addnorm. With trust_remote_code=True, transformers runs this file to load it."""

# This file is copied into users' folders, so it may use only public names.
from typing import Any

import transformers

try:
    from blocks import from_pretrained
except ImportError as error:
    raise ImportError("This model was rewired with addnorm, so loading it needs that package installed.") from error


class AutoConfig(transformers.PreTrainedConfig):
    model_type = "addnorm_rewired"


class _Loader:
    """Stands for the Auto class of the same name."""

    config_class = AutoConfig

    @classmethod
    def from_pretrained(cls, folder: Any, *args: Any, config: Any = None, **options: Any) -> Any:
        return from_pretrained(getattr(transformers, cls.__name__), folder, *args, config=config, **options)

    @classmethod
    def _from_config(cls, *args: Any, **options: Any) -> Any:
        raise ValueError("A rewired model cannot be built from its config alone. Load it with from_pretrained.")

    @classmethod
    def register_for_auto_class(cls, *args: Any, **options: Any) -> None:
        """The loaded model is of its family's own class, so there is nothing to register."""


def __getattr__(name: str) -> type:
    if not name.startswith("Auto"):
        raise AttributeError(name)
    return type(name, (_Loader,), {})

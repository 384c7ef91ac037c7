"""Changes a model that already exists."""

from .swapping import convert, revert

__all__ = ["convert", "revert"]

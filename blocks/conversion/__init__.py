"""Changes a model that already exists."""

from .rewiring.pretrained import from_pretrained
from .rewiring.rewire import rewire
from .swapping import convert, revert

__all__ = ["convert", "from_pretrained", "revert", "rewire"]

"""Moves the norms of an existing model to our kernels."""

from .swapping import convert, revert

__all__ = ["convert", "revert"]

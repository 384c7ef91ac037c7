"""All that only the stored data of earlier releases needs. It adds their names to our modules, and changes no class."""

from .rewired import load_rewired

__all__ = ["load_rewired"]

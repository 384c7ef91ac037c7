"""All that only the stored data of earlier releases needs. It adds their names to our modules, and changes no class."""

from .rewired import load_rewired, rewire_as_in_0_3

__all__ = ["load_rewired", "rewire_as_in_0_3"]

"""The name under which users' copies of the first release's `config.yaml` find the sweep's callback."""

from .command.sweep import TakeOver as Sweep

__all__ = ["Sweep"]

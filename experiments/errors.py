"""The errors that the command words itself."""

import importlib.util
import signal


class UserError(Exception):
    """A mistake in the command or its files. The message is all the user sees."""


class Damaged(UserError):
    """A stored file that cannot be read. It costs what the file held, and no more."""

    def __init__(self, path: object, reason: object) -> None:
        super().__init__(path, reason)

    def __str__(self) -> str:
        return "{} is damaged ({})".format(*self.args)


class SeesLaterTokens(UserError):
    """A model that is not causal."""


class OutOfReach(UserError):
    """No width gives the model the number of parameters that was asked for."""


class Terminated(SystemExit):
    """Ends the process after a signal, with the status that a shell gives that signal."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(128 + number)


def require_transformers(what: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{what} needs transformers. Run `pip install transformers`.")

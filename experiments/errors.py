"""The errors that the command words itself."""


class UserError(Exception):
    """A mistake in the command or its files. The message is all the user sees."""

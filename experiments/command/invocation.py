"""What the entry point and the running experiment both need to know about this command."""

from dataclasses import dataclass, field


class Stop(BaseException):
    """Carries an error out of a Hydra callback, which would turn an Exception into a warning and carry on."""


@dataclass
class Invocation:
    arguments: list[str] = field(default_factory=list)
    out: str | None = None
    """Set once there is work that the same command would resume."""

    def command(self) -> list[str]:
        """The command as typed, with its results folder spelt out."""
        if any(argument.lstrip("+").startswith("out=") for argument in self.arguments):
            return ["addnorm", *self.arguments]
        overrides = [argument for argument in self.arguments if argument not in ("-m", "--multirun")]
        flags = ["-m"] if overrides != self.arguments else []
        return ["addnorm", *flags, *overrides, f"out={self.out}"]


invocation = Invocation()

"""The `addnorm` command's entry point. It lies outside `blocks`, because importing that loads torch for seconds."""

import signal


def main() -> None:
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Nothing is lost yet, so Ctrl-C may just end the process.
    from blocks.experiments import cli  # type: ignore[import-not-found]  # It has this name only once installed.

    signal.signal(signal.SIGINT, handler)
    cli.main()

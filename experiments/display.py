"""Tables and progress bars for the terminal, and figures for files. None reads a user's text as markup."""

import io
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from tqdm import tqdm


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(Text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as captured:
        console.print(Text(title, style="bold"), soft_wrap=True)
        console.print(table)
    print(captured.get(), end="")


def progress(title: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A log file gets an update every ten seconds."""
    interval = 0.5 if sys.stderr.isatty() else 10
    layout = "{desc}: {n}/{total} |{bar:30}| {elapsed}, {remaining} to go"
    return tqdm(items, title, bar_format=layout, mininterval=interval, miniters=0, smoothing=0, **options)


def some(cases: list[str], separator: str = ", ", shown: int = 4) -> str:
    more = f"{separator}and {len(cases) - shown} more" if len(cases) > shown else ""
    return separator.join(cases[:shown]) + more


def listed(parts: list[str]) -> str:
    """As in a sentence: a, b and c."""
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last


def literal(text: str) -> str:
    """Matplotlib would read what lies between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text, and not its outlines.
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # TrueType. Publishers refuse the default, Type 3.
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()

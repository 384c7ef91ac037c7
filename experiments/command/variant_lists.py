"""Reads lists of variants, such as `[pre/rms,attnres/rms[group=3]]`, whose inner brackets Hydra's grammar rejects."""

import re
from dataclasses import dataclass

from ..errors import UserError

ENTRY = re.compile(r"(?P<ordering>[^/\[\]=]+)(/(?P<norm>[^\[\]=]+))?(\[(?P<options>.+)\])?")


@dataclass(frozen=True)
class Entry:
    """One entry of `compare.variants`."""

    text: str
    groups: dict[str, str]
    """Its ordering, and its norm if it names one."""
    options: dict[str, str]


def read_entry(text: str) -> Entry:
    found = ENTRY.fullmatch(text)
    options = [part.partition("=") for part in items(found["options"])] if found and found["options"] else []
    if not found or not all(key and value for key, _, value in options):
        raise UserError(f"compare.variants has {text!r}. Write a variant like pre/rms or attnres/rms[group=3].")
    groups = {group: found[group] for group in ("ordering", "norm") if found[group]}
    return Entry(text, groups, {key.strip(): value.strip() for key, _, value in options})


def items(text: str) -> list[str]:
    """Splits at the commas that stand outside brackets and quotes."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text):
        depth += (token == "[") - (token == "]")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]

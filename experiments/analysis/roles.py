"""A swept key is a setting, unless `report.across` makes it compared or `compare.tune` makes it tuned."""

from collections.abc import Iterable
from typing import Any

from ..errors import UserError
from ..store import names

Values = dict[str, Any]
"""Settings by their dotted keys."""
TUNED = "tuned"
"""Stands for whichever value the pilot chose."""
SCORED_ON = [f"data.{key}" for key in ("path", "val_path", "dtype", "val_tokens", "context", "sha256", "val_sha256")]


def as_compared(settings: Values, tuned: Iterable[str] = ()) -> Values:
    """Without what only follows from the other keys, is the pilot's choice, or only finds the data."""
    left_out = (*names.DERIVED, "data.path", "data.val_path")
    return {key: value for key, value in settings.items() if key not in left_out} | dict.fromkeys(tuned, TUNED)


def check_role(role: str, keys: list[str]) -> None:
    for key in keys:
        if key in SCORED_ON:
            raise UserError(
                f"{role} cannot take {key}, because losses on different data or windows cannot be compared."
            )
        if key in ("seed", "optim.lr", "ordering", "ordering.name", "norm", "norm.name"):
            raise UserError(
                f"{role} cannot take {key}. Seeds are always paired, rates tuned, and orderings and norms compared."
            )


def compared_keys(across: list[str], runs: list[Values]) -> list[str]:
    """The keys behind the names in `report.across`. An architecture comes with those of its arguments that vary."""
    check_role("report.across", across)
    known, keys = {key for run in runs for key in run}, []
    for name in across:
        if name == "architecture":
            keys += ["architecture.name", *varying_arguments("architecture.", runs)]
        elif name not in known:
            raise UserError(
                f"report.across={name} is no key of these runs. Write it in full, such as model.depth. "
                "For a config group, list the keys that it sets, such as [model.init,model.embed_std]."
            )
        elif any(run.get(name) == TUNED for run in runs):
            raise UserError(
                f"report.across cannot take {name}: the pilot tuned it, so only one of its values was tested."
            )
        elif not name.startswith(("ordering.", "norm.")):  # Those are part of the variant already.
            keys.append(name)
    return list(dict.fromkeys(keys))


def varying_arguments(group: str, runs: list[Values]) -> list[str]:
    """The argument of an ordering, say, counts only if it varies among orderings of one name."""
    keys: list[str] = []
    for name in dict.fromkeys(run.get(f"{group}name") for run in runs):
        namesakes = [run for run in runs if run.get(f"{group}name") == name]
        keys += [key for key in varying_keys(namesakes) if key.startswith(group) and key not in keys]
    return keys


def varying_keys(rows: list[Values]) -> list[str]:
    return [key for key in differing_keys(rows) if not _follows_the_width(key, rows)]


def differing_keys(rows: list[Values]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return [key for key in keys if len({row.get(key) for row in rows}) > 1]


def _follows_the_width(key: str, rows: list[Values]) -> bool:
    """As the feed-forward's width does under `model.ff_dim=2x`."""
    pairs: Any = {(row.get(key), row.get("model.dim")) for row in rows} if key.endswith(".ff_dim") else ()
    if not all(isinstance(number, int) for pair in pairs for number in pair) or len({dim for _, dim in pairs}) < 2:
        return False
    return max((own - 0.5) / dim for own, dim in pairs) <= min((own + 0.5) / dim for own, dim in pairs)


def short(key: str) -> str:
    """A key as a label has it. An architecture's own keys may be named like ours."""
    if key.endswith(".name"):
        return key.removesuffix(".name")
    return key if key.startswith("architecture.") else key.rpartition(".")[2]


def value_of(key: str, run: Values) -> Any:
    return run.get(key, "transformer" if key == "architecture.name" else None)


def spelt_out(values: Values) -> str:
    return ", ".join(f"{short(key)}={value}" for key, value in values.items())

"""Reads a sweep's folder into one table, in which only runs that differ in nothing but seed and rate share labels.

A *variant* is an ordering with a norm. A *setting* is everything else: initialisation, depth, warm-up, text and so on.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import UserError
from . import files

ALWAYS_NAMED = ["model.init", "model.depth", "optim.warmup_steps"]
OUTCOME = ["status", "val_loss", "initial_loss", "frequency_loss", "seconds", "error"]


def read_runs(out: Path) -> pd.DataFrame:
    # By owner, so that a run that is here twice, copied or once trained alone, counts as one seed.
    markers = [*out.glob(".run"), *sorted(out.glob("*/.run"))]
    folders = {path.read_bytes(): path.parent for path in markers if path.with_name("result.json").exists()}
    results = {folder: files.read_json(folder / "result.json") or {} for folder in folders.values()}
    results = {folder: result for folder, result in results.items() if "settings" in result}
    if not results:
        raise UserError(f"{out} holds no finished training run. Give out= the folder of a sweep.")
    settings = [_flatten(result["settings"]) for result in results.values()]
    shared = [key for key in settings[0] if not key.startswith(("ordering.", "norm.", "seed", "optim.lr"))]
    named = ALWAYS_NAMED + [key for key in _varying(settings, shared) if key not in ALWAYS_NAMED]
    texts = {result["data_sha256"]: Path(result["data_path"] or "default").name for result in results.values()}
    rows = []
    for (folder, result), flat in zip(results.items(), settings, strict=True):
        values = {key: flat[key] for key in named}
        if sha256 := values.pop("data.sha256", None):
            values["text"] = f"{texts[sha256]}@{sha256[:8]}"
        rows.append(
            {
                "ordering": flat["ordering.name"],
                "norm": flat["norm.name"],
                "depth": flat["model.depth"],
                "lr": flat["optim.lr"],
                "seed": flat["seed"],
                **{key: result.get(key) for key in OUTCOME},
                "init": flat["model.init"],
                "warmup_steps": flat["optim.warmup_steps"],
                **{key: value for key, value in values.items() if key not in ALWAYS_NAMED},
                "variant": f"{flat['ordering.name']}/{flat['norm.name']}",
                "setting": ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items()),
                "run": str(folder.relative_to(out)),
                "arguments": result["arguments"],
                "setting_values": values,
                "finished": (folder / "result.json").stat().st_mtime,
            }
        )
    runs = pd.DataFrame(rows).astype({"val_loss": float, "initial_loss": float, "frequency_loss": float})
    for _, namesakes in runs.groupby("variant"):  # One name may stand for several arguments, or versions of the code.
        group = [settings[index] for index in namesakes.index]
        keys = _varying(
            group, sorted({key for flat in group for key in flat if key.startswith(("ordering.", "norm."))})
        )
        for index, flat in zip(namesakes.index, group, strict=True):
            if keys:
                details = ",".join(f"{key.partition('.')[2]}={flat.get(key)}" for key in keys)
                runs.loc[index, "variant"] += f"[{details}]"
    return runs.sort_values(["init", "depth", "warmup_steps", "setting", "variant", "lr", "seed"], ignore_index=True)


def choose_baseline(wanted: str | None, variants: Sequence[str]) -> str:
    """`wanted` is a variant or just its ordering. Without it the baseline is pre-LN, or else the first variant.

    Among namesakes the first in `variants` wins.
    """
    name = wanted or "pre"
    for prefix in name, f"{name}/layer", f"{name}/":
        matches = [
            v for v in variants if prefix in (v, v.partition("[")[0]) or (prefix[-1] == "/" and v.startswith(prefix))
        ]
        if matches:
            return matches[0]
    if wanted:
        raise UserError(f"report.baseline={wanted} is not in this sweep. Choose from {', '.join(variants)}.")
    return variants[0]


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{key}.{name}" if name else key: json.dumps(item) if isinstance(item, (list, dict)) else item
        for key, value in values.items()
        for name, item in (value.items() if isinstance(value, dict) else [("", value)])
    }


def _varying(settings: list[dict[str, Any]], keys: list[str]) -> list[str]:
    return [key for key in keys if len({flat.get(key) for flat in settings}) > 1]

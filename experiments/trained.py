"""Loads the model that a run trained."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from .command import assembly
from .command.user_code import fingerprint
from .settings import USER_GROUPS, Report, TrainSettings
from .store import files, names, runs
from .store.migrations import MUON_RULE
from .training.sizing import Widths


def load_model(
    folder: str | os.PathLike[str], config_dir: str | None = None, *, allow_edits: bool = False
) -> tuple[nn.Module, str | None]:
    """Load the model that a run trained, on the CPU and in eval mode. Return it and its alphabet.

    The model maps ids `[batch, tokens]` to logits `[batch, tokens, vocabulary]`. The character `alphabet[i]` has the id
    i. For a run on token ids, the alphabet is None. If the run used code of yours, that code is imported and run,
    so load only folders that you trust.

    Args:
        folder: The run's folder, which holds its `result.json` and `last.ckpt`.
        config_dir: The folder with your code, if it has moved since the run was given it as `--config-dir`.
        allow_edits: Load the model even if your code has changed since the run. It is otherwise refused, because the
            weights may then compute another function.

    Examples:
        >>> from blocks.experiments.trained import load_model
        >>> model, alphabet = load_model("run")  # After `addnorm experiment=train out=run`.
        >>> model(torch.tensor([[alphabet.index("a")]])).shape == (1, 1, len(alphabet))
        True
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give the run's folder, which holds its result.json.")
    result = runs.read_result(folder)
    if result is None or result.status == "failed":
        raise FileNotFoundError(f"{folder} holds no finished training run. In a sweep, runs.csv names each folder.")
    checkpoint = files.read_checkpoint(folder / "last.ckpt") if (folder / "last.ckpt").exists() else None
    if checkpoint is None or checkpoint["global_step"] != result.steps:
        raise FileNotFoundError(
            f"{folder} kept no final checkpoint. Delete its result.json, and run its command again with "
            "trainer.keep_checkpoints=true."
        )
    own_dirs = [word.removeprefix("--config-dir=") for word in result.arguments if word.startswith("--config-dir=")]
    sys.path += [place for place in ([str(config_dir)] if config_dir else own_dirs) if place not in sys.path]

    settings = _settings(result)
    for group in USER_GROUPS:
        choice = getattr(settings, group)
        if choice and not allow_edits and fingerprint(choice) != result.settings[group].get("code"):
            raise ValueError(
                f"The code of {group}={choice.name} has changed since this run was trained. Pass a folder with the "
                "earlier code as config_dir=, or allow_edits=True if the change cannot affect what it computes."
            )
    with torch.random.fork_rng(devices=[]):
        model = assembly.build_model(settings, checkpoint.get("vocabulary_size") or len(checkpoint["alphabet"]))
    nn.ModuleDict({"model": model}).load_state_dict(checkpoint["state_dict"])  # As in the learner that saved it.
    return model.eval(), checkpoint["alphabet"]


def _settings(result: runs.Result) -> TrainSettings:
    """A result holds what names the run. The rest cannot change the model."""
    values = names.filled(result.settings | {"out": ".", "report": dict.fromkeys(Report.model_fields)})
    values["trainer"]["checkpoint_seconds"] = 0
    values["optim"].pop(MUON_RULE, None)
    values["data"] = result.data_options()
    for group in USER_GROUPS:
        if values[group]:
            values[group].pop("code", None)
    widths = [values["model"].pop(key) for key in ("derived_dim", "derived_ff_dim") if key in values["model"]]
    settings = TrainSettings.model_validate(values)
    return assembly.with_widths(settings, Widths(*widths)) if widths else settings

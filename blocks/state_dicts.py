"""Makes a strict load refuse weights that were saved from another function, though their keys and shapes fit.

What a module computes is recorded in the state dict's `_metadata`, so no key is added.
"""

from typing import Any

from torch import nn

RECORD = "addnorm"
ADVICE = "Build the model as it was built then, or pass strict=False to change the function"
CHECKPOINTED = "_checkpoint_wrapped_module"


class Recorded(nn.Module):
    def _computes(self) -> dict[str, str]:
        """What decides the function, beside the weights. Only the entries that both sides have are compared."""
        raise NotImplementedError

    def _described(self) -> str:
        return ", ".join(filter(None, self._computes().values()))

    def _differences(self, saved: dict[str, str]) -> set[str]:
        own = self._computes()
        return {name for name, value in saved.items() if own.get(name, value) != value}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        record = {"computes": self._computes(), "described": self._described()}
        for path in _paths(prefix):
            getattr(destination, "_metadata", {}).setdefault(path, {})[RECORD] = record

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: list[str], errors: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        saved = metadata.get(RECORD)
        # `strict` is always True here, and `errors` would be raised under strict=False too. One place is enough.
        if saved and self._differences(saved["computes"]) and not any(key.endswith(ADVICE) for key in unexpected):
            place = prefix[:-1] or "The module"
            unexpected.append(f"{place} was saved from {saved['described']}, but is {self._described()}. {ADVICE}")


def _paths(prefix: str) -> list[str]:
    """Where a load may look for the record. PyTorch's checkpoint wrapper hides its name in the keys, but not here."""
    names = [name for name in prefix.split(".")[:-1] if name != CHECKPOINTED]
    wrapped = [[*names[:place], CHECKPOINTED, *names[place:]] for place in range(len(names) + 1)]
    return [prefix[:-1], *map(".".join, [names, *wrapped])]

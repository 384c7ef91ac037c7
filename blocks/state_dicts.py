"""Makes a strict load refuse weights that were saved from another function, though their keys and shapes fit.

What a module computes is recorded in the state dict's `_metadata`, so no key is added.
"""

from typing import Any

from torch import nn

RECORD = "addnorm"
ADVICE = "Build the model as it was built then, or pass strict=False to change the function"


class Recorded(nn.Module):
    def _computes(self) -> dict[str, str]:
        """What decides the function, beside the weights. Only the entries that both sides have are compared."""
        raise NotImplementedError

    def _described(self) -> str:
        return ", ".join(filter(None, self._computes().values()))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        own = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        own[RECORD] = {"computes": self._computes(), "described": self._described()}

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, unexpected: list[str], errors: Any
    ) -> None:
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        saved, own = metadata.get(RECORD, {"computes": {}}), self._computes()
        differs = any(own.get(name, value) != value for name, value in saved["computes"].items())
        # `strict` is always True here, and `errors` would be raised under strict=False too. One place is enough.
        if differs and not any(key.endswith(ADVICE) for key in unexpected):
            place = prefix[:-1] or "The module"
            unexpected.append(f"{place} was saved from {saved['described']}, but is {self._described()}. {ADVICE}")

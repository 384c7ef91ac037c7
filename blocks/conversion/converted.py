"""The class of a converted module: its own, under the same name, with our forward pass."""

import copyreg
import functools
import inspect
import pickle
from abc import ABCMeta
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from ..initialising import INITIALISED
from ..norms import LayerNorm, RMSNorm
from ..private import parameters_in
from ..subclasses import namesake

PYTORCHS: dict[type, Any] = {LayerNorm: nn.LayerNorm, RMSNorm: nn.RMSNorm}
FOLLOWED = "training", "eps", "forward"
"""The attributes that may change under a formula."""


class Converted(ABCMeta):
    """The type of these classes. Pickle cannot find them by name, so it is told how to build them again."""

    recipe: tuple[type[nn.Module], bool, str | None]


class _RMSNormBase(RMSNorm):
    forward = nn.RMSNorm.forward  # A subclass of PyTorch's norm must still find that under `super()`.


@functools.cache  # Pickles call it by this name.
def converted_class(original: Any, is_rms_norm: bool, eps_alias: str | None) -> Any:
    """With `is_rms_norm` it is an `RMSNorm` too, whose `eps` may stand for the class's own attribute `eps_alias`."""
    keywords = {"x", *list(inspect.signature(original.forward).parameters)[1:]}
    own_forward = PYTORCHS.get(original, original).forward

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        inputs = [*args, *kwargs.values()]
        if len(inputs) == 1 and self._formula is not None and all(name in keywords for name in kwargs):
            (x,), formula = inputs, self._formula
            ranks = formula.first_axis_ranks
            if isinstance(x, Tensor) and x.dim() in ranks if ranks else isinstance(x, (Tensor, Proxy)):
                return formula(self, x, getattr(self, self._backend_name), own_forward)
        return original.forward(self, *args, **kwargs)

    def build_unconverted(self: Any, *args: Any, **kwargs: Any) -> None:
        """`type(norm)(width)` may compute another formula, as its arguments decide."""
        object.__setattr__(self, "__class__", original)
        original.__init__(self, *args, **kwargs)

    def set_attribute(self: Any, name: str, value: Any) -> None:
        """The formula was found with the attributes as they were. After a change, the class's own code runs again."""
        formula = vars(self).get("_formula")
        if formula and name[0] != "_" and name not in (*FOLLOWED, self._backend_name, formula.eps_name):
            before = vars(self).get(name, parameters_in(self).get(name, getattr(original, name, value)))
            self._formula = formula if _are_alike(before, value) else None
        super(kind, self).__setattr__(name, value)

    members: dict[str, Any] = {"forward": forward, "__init__": build_unconverted, "__setattr__": set_attribute}
    members[INITIALISED] = False  # It is still the model's own norm, which the model's own rule initialises.
    members["recipe"] = original, is_rms_norm, eps_alias
    members["extra_repr"] = nn.Module.extra_repr if original is RMSNorm and eps_alias else original.extra_repr
    if eps_alias:
        members["eps"] = property(lambda self: getattr(self, eps_alias), lambda self, to: setattr(self, eps_alias, to))
    bases = (original, _RMSNormBase) if is_rms_norm and original is not RMSNorm else (original,)
    kind = namesake(original, bases, members, Converted)
    return kind


def _are_alike(before: Any, after: Any) -> bool:
    if isinstance(before, nn.Parameter) and isinstance(after, Tensor):
        return True
    return before is after or (
        isinstance(before, (str, int, float, tuple)) and type(before) is type(after) and before == after
    )


def _reduce(kind: Converted) -> Any:
    original, is_rms_norm, eps_alias = kind.recipe
    try:
        pickle.dumps(original)
    except (pickle.PicklingError, AttributeError):
        if not is_rms_norm:
            raise
        original = RMSNorm  # A class without a public name cannot be stored, but what it computes can.
    return converted_class, (original, is_rms_norm, eps_alias)


copyreg.pickle(Converted, _reduce)

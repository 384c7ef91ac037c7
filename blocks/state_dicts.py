"""Makes a strict load refuse weights that were saved under another ordering or norm, though their keys and shapes fit.

Each wrapper records what it computes in the state dict's metadata, so no key is added.
"""

from typing import Any

from .norms import formula_of
from .orderings import PLACES
from .private import CHECKPOINTED, METADATA

RECORD = "addnorm"
ADVICE = "Build the model as it was built then, or pass strict=False to change the function"


def computes(wrapper: Any) -> dict[str, str]:
    """Its terms, its design, and the formula of each norm whose formula we know."""
    terms = [place for place in PLACES if getattr(wrapper.ordering, place)]
    scales = {name: getattr(wrapper.ordering, name) for name in ("residual_scale", "input_scale", "branch_scale")}
    terms += [f"{name}={float(scale):.6g}" for name, scale in scales.items() if scale != 1]
    formulas = {place: formula for place in PLACES if (formula := formula_of(getattr(wrapper, place)))}
    return {
        "terms": ", ".join(terms),
        "design": "" if wrapper.design is None else wrapper.design._identity(),
        **formulas,
    }


def described(wrapper: Any) -> str:
    parts = computes(wrapper)
    norms = dict.fromkeys(f"norm={parts[place]}" for place in PLACES if place in parts)
    return f"{wrapper.ordering_name}({', '.join(filter(None, [parts['design'], parts['terms'], *norms]))})"


def write_record(wrapper: Any, state: Any, prefix: str) -> None:
    """Wherever a load may look for it: PyTorch's checkpoint wrapper hides its name in the keys, but not here."""
    record = {"computes": computes(wrapper), "described": described(wrapper)}
    names = [name for name in prefix.split(".")[:-1] if name != CHECKPOINTED]
    wrapped = [[*names[:place], CHECKPOINTED, *names[place:]] for place in range(len(names) + 1)]
    for path in prefix[:-1], *map(".".join, [names, *wrapped]):
        getattr(state, METADATA, {}).setdefault(path, {})[RECORD] = record


def check_record(wrapper: Any, saved: Any, prefix: str, unexpected: list[str]) -> None:
    """A difference counts as an unexpected key, which `strict=False` lets pass. Naming the first place is enough."""
    differs = saved and any(saved["computes"].get(name, own) != own for name, own in computes(wrapper).items())
    if differs and not any(key.endswith(ADVICE) for key in unexpected):
        place = prefix[:-1] or "The module"
        unexpected.append(f"{place} was saved from {saved['described']}, but is {described(wrapper)}. {ADVICE}")

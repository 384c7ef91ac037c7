"""Up to format 3, a `deepnorm` wrapper that was built by hand always counted two sublayers to a block."""

import dataclasses
import warnings
from typing import Any

from ..state_dicts import RECORD

NAME = "older deepnorm"


def take_older_scale(wrapper: Any, metadata: dict[str, Any]) -> None:
    """For the weights of those releases, which have a version but no record, and for those trained on from them."""
    older, record = (2 * wrapper.deepnorm_depth) ** 0.25, metadata.get(RECORD)
    if older == wrapper.ordering.residual_scale or "version" not in metadata:
        return
    if not record:
        warnings.warn(
            f"These deepnorm weights are from before addnorm 0.3.0, so they get its residual_scale of {older:.6g}. "
            "If they were trained with another, pass it to the wrapper as residual_scale=.",
            stacklevel=2,
        )
    if not record or record["described"].startswith(f"{NAME}(norm_out, residual_scale={older:.6g}"):
        wrapper.ordering, wrapper.ordering_name = dataclasses.replace(wrapper.ordering, residual_scale=older), NAME

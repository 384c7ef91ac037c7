"""The type and range of each `data` key. Their usual values are in `configs/training.yaml`."""

from typing import Literal

from pydantic import PositiveInt

from ..schema import Section


class Data(Section):
    path: str | None
    val_path: str | None
    dtype: Literal["uint8", "uint16", "uint32", "int32", "uint64", "int64"] | None
    context: PositiveInt
    batch_size: PositiveInt
    val_tokens: PositiveInt | None

"""The type and range of each `data` key. Their usual values are in `configs/training.yaml`."""

from pydantic import PositiveInt

from ..schema import Section


class Data(Section):
    path: str | None
    val_path: str | None
    context: PositiveInt
    batch_size: PositiveInt
    val_tokens: PositiveInt | None

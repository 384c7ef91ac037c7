"""Watches one call of a model, to find the weights that it multiplies by and the matrices that each of them packs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from blocks.calls import quietly

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm"}
CASTS = {"to", "type_as", "float", "contiguous"}
RESHAPES = {"view", "reshape", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "t", "__get__"}
SPLITS = {"split", "split_with_sizes", "chunk", "tensor_split", "unbind", "narrow", "__getitem__"}


class Packing(NamedTuple):
    """A weight's last two axes hold matrices, which compute the sets of outputs in `parts`."""

    parts: tuple[tuple[int, ...], ...]
    by_columns: bool = False
    """Whether each output has a column of the weight, and not a row as in nn.Linear."""

    @classmethod
    def of_sizes(cls, *sizes: int) -> "Packing":
        return cls(tuple(tuple(own.tolist()) for own in torch.arange(sum(sizes)).split(sizes)))


class Outputs(NamedTuple):
    """A product with this weight. `numbers` has its shape, and says which output stands at each place."""

    weight: Tensor
    numbers: Tensor
    has_heads: bool = False


class Watch(TorchFunctionMode):
    def __init__(self, model: nn.Module, ids: Tensor) -> None:
        super().__init__()
        self._weights = WeakIdKeyDictionary({own: own for own in model.parameters() if own.dim() > 1})
        self._outputs = WeakIdKeyDictionary()
        self._by_columns: dict[Tensor, bool] = {}
        self._pieces: dict[Tensor, dict[tuple[int, ...], bool]] = {}
        self._last: tuple[Tensor, int] | None = None
        with quietly(model), self:
            logits = model(ids)
        self.head = self._last[0] if self._last and self._last[1] == logits.shape[-1] else None
        """The last weight to be used, if it gives as many outputs as there are logits."""

    def packings(self) -> dict[Tensor, Packing]:
        """Once it has heads, a query is cut in two to be rotated. So there, only a split in three counts."""
        found = {}
        for weight, by_columns in self._by_columns.items():
            pieces, every = self._pieces.get(weight, {}), list(range(weight.shape[-1 if by_columns else -2]))
            is_packed = sorted(sum(pieces, ())) == every and (len(pieces) == 3 or not any(pieces.values()))
            found[weight] = Packing(tuple(sorted(pieces)) if is_packed else (tuple(every),), by_columns)
        return found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name, first = getattr(function, "__name__", ""), args[0] if args else None
        if name in PRODUCTS or "grouped_mm" in name:
            self._note_product(name, args, result)
        elif isinstance(first, Tensor) and isinstance(result, Tensor) and first in self._weights:
            if name in CASTS | RESHAPES | {"__getitem__"} and result.dim() > 1:  # Such as one expert, or a transpose.
                self._weights[result] = self._weights[first]
        elif isinstance(first, Tensor) and first in self._outputs:
            self._follow(self._outputs[first], name, lambda index: function(index, *args[1:], **kwargs), result)
        return result

    def _note_product(self, name: str, args: Any, result: Tensor) -> None:
        for place, operand in enumerate(args):
            if isinstance(operand, Tensor) and operand in self._weights and not (name == "addmm" and place == 0):
                weight, is_first = self._weights[operand], place == 0
                self._by_columns[weight] = operand.stride(-2 if name == "linear" or is_first else -1) == 1
                outputs = operand.shape[-2 if name == "linear" or is_first else -1]
                index = torch.arange(outputs, device=result.device)
                index = index[:, None] if is_first and result.dim() > 1 else index
                self._outputs[result] = Outputs(weight, index.expand(result.shape).contiguous())
                self._last = weight, outputs
                return

    def _follow(self, outputs: Outputs, name: str, apply: Any, result: Any) -> None:
        if name in CASTS | {"masked_fill", "masked_fill_", "add_", "__iadd__"}:  # Experts get their bias in place.
            self._outputs[result] = outputs
        elif name in RESHAPES and isinstance(result, Tensor):
            index = apply(outputs.numbers)
            has_heads = outputs.has_heads or result.dim() > max(outputs.numbers.dim(), 3)
            self._outputs[result] = Outputs(
                outputs.weight, index, has_heads or result.shape[-1] != outputs.numbers.shape[-1]
            )
        elif name in SPLITS:
            pieces = apply(outputs.numbers) if outputs.numbers.numel() else ()
            for piece in [pieces] if isinstance(pieces, Tensor) else pieces:
                own = tuple(piece.unique().tolist())
                if 0 < len(own) < outputs.numbers.max() + 1:  # Otherwise it only picks some tokens.
                    self._pieces.setdefault(outputs.weight, {})[own] = outputs.has_heads

"""Our own Transformer: its block and stack, and the sublayers, masks, cache and positions that they are made of."""

from .preset import TransformerBlock, TransformerStack

__all__ = ["TransformerBlock", "TransformerStack"]

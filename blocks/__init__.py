"""The Transformer's Add & Norm: exact, fused norms, and the orderings that place them."""

from .conversion import convert
from .functional import add_norm, layer_norm, layer_norm_forward, post_norm_residual, rms_norm
from .norms import DyT, LayerNorm, PostNormResidual, RMSNorm
from .orderings import Ordering, Position
from .residual import SublayerWrapper, final_norm
from .transformer import TransformerBlock, TransformerStack

__all__ = [
    "DyT",
    "LayerNorm",
    "Ordering",
    "Position",
    "PostNormResidual",
    "RMSNorm",
    "SublayerWrapper",
    "TransformerBlock",
    "TransformerStack",
    "add_norm",
    "convert",
    "final_norm",
    "layer_norm",
    "layer_norm_forward",
    "post_norm_residual",
    "rms_norm",
]

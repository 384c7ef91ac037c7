"""The Transformer's Add & Norm: exact, fused norms, and the orderings that place them."""

from .conversion import convert, revert
from .design import Design, Site
from .functional import add_norm, layer_norm, layer_norm_forward, post_norm_residual, rms_norm
from .layout import final_norm
from .legacy import names as _names  # noqa: F401 (old pickles ask for these)
from .norms import DyT, LayerNorm, PostNormResidual, RMSNorm
from .orderings import Ordering, Position
from .parallel import parallelize
from .parameters import residual_parameters
from .residual import SublayerWrapper
from .rewiring.pretrained import from_pretrained
from .rewiring.rewire import rewire
from .stack import Stack
from .streams import (
    AttentionResiduals,
    GatedStreams,
    HyperConnections,
    IdentityHyperConnections,
    ManifoldHyperConnections,
)
from .transformer import TransformerBlock, TransformerStack

__version__ = "0.4.0"
__all__ = [
    "AttentionResiduals",
    "Design",
    "DyT",
    "GatedStreams",
    "HyperConnections",
    "IdentityHyperConnections",
    "LayerNorm",
    "ManifoldHyperConnections",
    "Ordering",
    "Position",
    "PostNormResidual",
    "RMSNorm",
    "Site",
    "Stack",
    "SublayerWrapper",
    "TransformerBlock",
    "TransformerStack",
    "add_norm",
    "convert",
    "final_norm",
    "from_pretrained",
    "layer_norm",
    "layer_norm_forward",
    "parallelize",
    "post_norm_residual",
    "residual_parameters",
    "revert",
    "rewire",
    "rms_norm",
]

"""The designs that carry more than one vector for each token. Each file holds one, and its options."""

from collections.abc import Callable

from ..design import Design, Site
from .attnres import AttentionResiduals
from .gated import GatedStreams
from .hc import HyperConnections
from .mhc import ManifoldHyperConnections

DESIGNS: dict[str, Callable[[Site], Design]] = {
    "hc": HyperConnections(),
    "mhc": ManifoldHyperConnections(),
    "attnres": AttentionResiduals(),
    "gated": GatedStreams(),
}

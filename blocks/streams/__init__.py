"""The designs that carry more than one vector for each token. Each file holds one, and its options."""

from collections.abc import Callable

from ..design import Design, Site
from .attnres import AttentionResiduals, SourceStep
from .gated import GatedStreams
from .hc import HyperConnections
from .ihc import IdentityHyperConnections
from .mhc import ManifoldHead, ManifoldHyperConnections
from .shared import Streams

DESIGNS: dict[str, Callable[[Site], Design]] = {
    "hc": HyperConnections(),
    "mhc": ManifoldHyperConnections(),
    "ihc": IdentityHyperConnections(),
    "attnres": AttentionResiduals(),
    "gated": GatedStreams(),
}
WITH_BACKEND = Streams, SourceStep, ManifoldHead
"""The modules whose `backend` chooses how their own steps and norms run."""

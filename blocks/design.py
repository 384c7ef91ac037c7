"""The interface of a residual design, and the `Site` that tells a wrapper or a design where and how to build."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .checks import BACKENDS, check_choice, check_count, check_eps, check_flag
from .initialising import Initialising, check_resettable, claim
from .norms import DynamicTanh, DyT, LayerNorm, PostNormResidual, PostRMSResidual, RMSNorm, ZeroCenteredNorm
from .orderings import Ordering, Position

NORMS = ("layer", "rms", "rms1p", "dyt")
NormLike = str | DyT | Callable[..., nn.Module]


class Site(Position):
    """A `Position`, together with the options of the norms and parameters that are built there.

    Wrappers and stacks make one from their keywords, and hand it to a `Design`. `dim`, `eps`, `backend`, `device` and
    `dtype` are attributes, beside those of a `Position`.

    Args:
        dim: The number of features of a token.
        norm: `"layer"`, `"rms"`, `"rms1p"`, `"dyt"`, a `DyT`, or a callable that builds a module from `(dim, eps=eps)`.
        eps: The small number that the norms add to the variance.
        bias: Whether the norms have a learned shift, if their kind allows one.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        device: The device of new parameters.
        dtype: The dtype of new parameters.
        layer: The number of the block, from 0. An ordering that needs its place raises an error without it.
        depth: The number of blocks, for such orderings too.
        sublayer: The place in the block, from 0, for such orderings too.
        sublayers: The number of sublayers in a block, or a list with the number for each block.
        memory_efficient: Passed on to the norms. See `LayerNorm`.

    Examples:
        >>> site = blocks.Site(64, "rms", layer=1, depth=6, sublayer=0)
        >>> site.index, site.steps, site.parameter(site.dim).shape
        (2, 12, torch.Size([64]))
    """

    will_be_loaded = False
    """Whether a checkpoint is known to follow, which fills all that has a state-dict key."""

    def __init__(
        self,
        dim: int,
        norm: NormLike,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        layer: int | None = None,
        depth: int | None = None,
        sublayer: int | None = None,
        sublayers: Any = 2,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(layer, depth, sublayer, sublayers)
        check_count("dim", dim)
        check_flag("bias", bias)
        check_flag("memory_efficient", memory_efficient)
        check_choice("backend", backend, BACKENDS)
        if isinstance(norm, nn.Module):
            raise TypeError(f"norm must build a new module for each place, got an instance of {type(norm).__name__}.")
        if not (callable(norm) or isinstance(norm, DyT)):
            check_choice("norm", norm, NORMS)
        self.dim, self.kind, self.eps, self.bias, self.backend = dim, norm, check_eps(eps), bias, backend
        self.device, self.dtype, self.memory_efficient = device, dtype, memory_efficient

    def norm(self, adds: bool = False, dim: int | None = None) -> nn.Module:
        """Build a new norm of the chosen kind, for tokens of shape `[..., dim]`.

        Args:
            adds: Whether to choose a norm that also adds a sublayer's output, if this kind has one.
            dim: Another number of features than the site's.
        """
        dim, kind, eps, device, dtype = dim or self.dim, self.kind, self.eps, self.device, self.dtype
        options: dict[str, Any] = {"backend": self.backend, "memory_efficient": self.memory_efficient}
        if callable(kind):
            norm = kind(dim, eps=eps)
        elif kind == "layer":
            norm = (PostNormResidual if adds else LayerNorm)(dim, eps, True, self.bias, device, dtype, **options)
        elif kind == "rms":
            norm = (PostRMSResidual if adds else RMSNorm)(dim, eps, True, device, dtype, **options)
        elif kind == "rms1p":
            norm = ZeroCenteredNorm(dim, eps, device, dtype, **options)
        else:
            norm = DynamicTanh(dim, self.bias, device, dtype, (kind if isinstance(kind, DyT) else DyT()).alpha)
        return self.adopt(norm)

    def adopt(self, module: nn.Module) -> Any:
        """Move a new module to the site's device and dtype, and make it ours to initialise."""
        module = module.to(device=self.device, dtype=self.dtype)
        check_resettable(module, loaded=module.state_dict() if self.will_be_loaded else ())
        claim(module.modules())
        return module

    def parameter(self, *shape: int) -> nn.Parameter:
        """Return an empty parameter of that shape, in the model's dtype and on its device. You fill it."""
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))


class _Default(str):
    """Tells an argument that was left out from one that was given with the same value."""


DEFAULT_NORM = _Default("layer")


def site_for(dim: int | Site, norm: NormLike, **keywords: Any) -> Site:
    """A new site from a constructor's keywords, or the site that it was given in the place of `dim`."""
    if not isinstance(dim, Site):
        return Site(dim, "layer" if norm is DEFAULT_NORM else norm, **keywords)
    parameters = inspect.signature(Site).parameters
    given = [name for name, value in keywords.items() if repr(value) != repr(parameters[name].default)]
    if given or norm is not DEFAULT_NORM:
        raise TypeError(f"A Site has its own {min(given, default='norm')}=, so pass that to the Site instead.")
    return dim


class Design(Initialising):
    """The base class of a design: an ordering with its own rule for reading and writing the residual stream.

    Pass your subclass as `ordering=`. Each wrapper builds one instance, and computes the following with the norms and
    scales that `terms` names:

        x, kept = read(state)
        state = write(kept, norm_branch(F(norm_in(x))))

    The first wrapper's state is the stack's input, of shape `[..., dim]`. A state must be one tensor with its features
    last, because reentrant checkpointing does not look into containers, and a compiler would count their items.
    On the meta device, a design with parameters or buffers needs a `reset_parameters` that fills them all.

    Args:
        at: The `Site` at which the design is built.

    Examples:
        >>> class Average(blocks.Design):
        ...     def write(self, kept, branch):
        ...         return (kept + branch) / 2
        >>> blocks.TransformerStack(64, heads=4, depth=2, ordering=Average)(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    terms = Ordering(norm_in=True, final_norm=True)
    """The norms and scales around the sublayer. It may not have `norm_out`, `residual_scale` or `parallel`."""
    carries: str | None = None
    """A name for the state, such as "4 streams". A stack refuses to mix designs whose names for it differ."""
    adds_axes_in_front = False
    """Whether the state's own axes come ahead of the tokens', and not after them. Sequence parallelism must know."""
    is_first: bool
    """Whether this instance is given the stack's input. Set it if your design has a state."""

    def __init__(self, at: Site) -> None:
        super().__init__()

    def forward(self, tensor: Tensor, *kept: Any) -> Any:
        """Either half as a call of the module, because hooks that fetch its parameters run only around a call."""
        return self.write(kept[0], tensor) if kept else self.read(tensor)

    def _identity(self) -> str:
        """Tells this design from those that have the same parameters."""
        owner = next(kind for kind in type(self).__mro__ if vars(kind).keys() & {"read", "write"})
        return "" if owner is Design else owner.__name__

    def read(self, state: Tensor) -> tuple[Tensor, Any]:
        """Return the sublayer's input `[..., dim]`, and whatever `write` needs. By default both are the state."""
        return state, state

    def write(self, kept: Any, branch: Tensor) -> Tensor:
        """Return the next state, given the sublayer's output `branch`. By default that is `kept + branch`."""
        return kept + branch

    def end(self, at: Site) -> nn.Module:
        """Build the module that turns the last state into tokens, before the final norm. The default is an identity."""
        return nn.Identity()

    def summary(self, state: Tensor) -> Tensor:
        """Return one vector for each token, `[..., dim]`, for the diagnostics to measure. By default that is the state.

        It may use no parameters, because they could be sharded by the time it is called.
        """
        return state

    def each_stream(self, state: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the state after `function`, which maps tokens `[..., dim]`, has been applied to each of its streams.

        This is how a model's arithmetic between its blocks reaches the state. By default, a design that overrides
        `read` raises an error.
        """
        if has_a_state(self):
            raise ValueError(why_no_arithmetic(self))
        return function(state)


def has_a_state(step: object) -> bool:
    return isinstance(step, Design) and type(step).read is not Design.read


def has_streams(design: Design) -> bool:
    return type(design).each_stream is not Design.each_stream


def why_no_arithmetic(design: Design) -> str:
    lack = "has no parallel streams that arithmetic between the blocks could scale or add to"
    if not type(design).__module__.startswith("blocks."):
        lack = f"arithmetic between the blocks needs {type(design).__name__}.each_stream. Define that method"
        return f"This design carries {design.carries or 'a state of its own'}, so {lack}."
    return f"This design carries {design.carries}, and {lack}. Choose one that has, such as mhc or ihc."


OrderingLike = str | Ordering | Callable[[Site], Ordering | Design]

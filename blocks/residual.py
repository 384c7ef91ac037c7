"""One residual connection, in two halves: read the sublayer's input, then write its output back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from . import calls, state_dicts
from .checks import DTYPES, check_choice, check_probability
from .design import DEFAULT_NORM, Design, NormLike, OrderingLike, Site, has_a_state, site_for
from .initialising import INITIALISED, Initialising, claim
from .interop import check_parallelized, is_distributed, is_dtensor
from .norms import add_and_normalize
from .orderings import ORDERINGS, Ordering
from .scaling import scale_once
from .streams import DESIGNS

NAMED = ORDERINGS | DESIGNS
UNSCALED = (
    "This ordering needs smaller initial weights, and none were scaled. Once the weights are drawn, call "
    "stack.scale_init_(), or pass the sublayer's value, output or feed-forward weights to wrapper.scale_init_(). "
    "To keep the weights as they are, use load_state_dict, or build with init_scale=1."
)


def resolve(ordering: OrderingLike, at: Site) -> Ordering | Design:
    """The terms, or the new design, that a name or a user's own object stands for at this place."""
    if isinstance(ordering, nn.Module):
        raise TypeError(
            f"ordering must build a new design for each place, got an instance of {type(ordering).__name__}."
        )
    if any(ordering is type(design) for design in DESIGNS.values()):
        raise TypeError(
            "ordering takes an instance of these options, such as HyperConnections() or GatedStreams(streams=2)."
        )
    if isinstance(ordering, str):
        check_choice("ordering", ordering, NAMED)
        ordering = NAMED[ordering]
    step = ordering(at) if callable(ordering) else ordering
    if not isinstance(step, (Ordering, Design)):
        raise TypeError(
            f"ordering must be a name, an Ordering, or a function that returns one or a Design, got {step!r}."
        )
    return step


def name_of(ordering: Any) -> str:
    """For messages. An `Ordering` has none, since its terms say it all."""
    if isinstance(ordering, (str, Ordering)):
        return ordering if isinstance(ordering, str) else ""
    named = getattr(ordering, "func", ordering)
    return getattr(named, "__name__", type(named).__name__)


class Kept(NamedTuple):
    """What `read` hands to `write`."""

    x: Tensor
    """The tokens before `norm_in`."""
    for_design: Any
    is_branch_normalized: bool = False
    """A rewired block applies `norm_branch` itself, ahead of its own dropout."""


class SublayerWrapper(Initialising):
    """A residual connection and its norms around one sublayer F, such as an attention or a feed-forward.

    `wrapper(x, sublayer)` maps tokens of shape `[..., dim]` to the same shape. The ordering says which of these terms
    exist:

        branch = drop_path(dropout(norm_branch(F(input_scale * norm_in(x)))))
        y = norm_out(residual_scale * x + branch_scale * gate * layer_scale * branch)

    If the ordering is a design, such as `"mhc"`, the wrappers of a stack pass on a larger *state*, from which the
    design reads x and to which it writes the branch. Otherwise the state is just x.

    The norms are the attributes `norm_in`, `norm_branch` and `norm_out`, which are None where the ordering has none.
    You may replace one, or put it inside another module. These three, `gate`, `layer_scale` and `design` are the
    state-dict keys.

    The keywords from `eps` on are those of `Site`. `layer`, `depth`, `sublayer` and `sublayers` give the wrapper's
    place, which some orderings need.

    Args:
        dim: The number of features of a token, or a `Site`, which then also stands for `norm` and for its own keywords.
        ordering: Where the norms go. Give one of the names `"post"`, `"pre"`, `"sandwich"`, `"branch"`, `"deepnorm"`,
            `"mix"`, `"scaled_pre"`, `"rezero"`, `"parallel"`, `"hc"`, `"mhc"`, `"ihc"`, `"attnres"` and `"gated"`. Or
            give an `Ordering`, a design's options such as `HyperConnections(streams=2)`, a subclass of `Design`, or a
            function from a `Position` to an `Ordering` or a `Design`.
        norm: `"layer"`, `"rms"`, `"rms1p"`, `"dyt"`, a `DyT`, or a callable that builds a module from `(dim, eps=eps)`.
            The default is `"layer"`.
        dropout: The probability of dropping each number of the branch, after its norm.
        drop_path: The probability of dropping the whole branch of a sample. Samples lie along the first axis.
        residual_scale: Replaces the ordering's own factor on x.
        init_scale: Replaces the ordering's own factor on the initial weights, which `scale_init_` applies.
        stream_dtype: The dtype of the state, such as float32 in a bfloat16 model. F still gets the model's dtype.

    Examples:
        >>> x, feed_forward = torch.randn(2, 10, 64), nn.Linear(64, 64)
        >>> blocks.SublayerWrapper(64, ordering="pre")(x, feed_forward).shape
        torch.Size([2, 10, 64])
    """

    split: Any = None
    """How the stream lies on a mesh, once `blocks.parallelize` has said so."""

    def __init__(
        self,
        dim: int | Site,
        ordering: OrderingLike = "post",
        norm: NormLike = DEFAULT_NORM,
        *,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        stream_dtype: torch.dtype | None = None,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        memory_efficient: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        layer: int | None = None,
        depth: int | None = None,
        sublayer: int | None = None,
        sublayers: Any = 2,
    ) -> None:
        super().__init__()
        norms = {"eps": eps, "bias": bias, "backend": backend, "memory_efficient": memory_efficient}
        place = {"layer": layer, "depth": depth, "sublayer": sublayer, "sublayers": sublayers}
        at = site_for(dim, norm, device=device, dtype=dtype, **norms, **place)
        given = {"residual_scale": residual_scale, "init_scale": init_scale}
        scales: dict[str, Any] = {name: scale for name, scale in given.items() if scale is not None}
        step = ordering if isinstance(ordering, Design) else resolve(ordering, at)  # A layout has resolved it.
        self.design = at.adopt(step) if isinstance(step, Design) else None
        self.ordering = terms = replace(step.terms if isinstance(step, Design) else step, **scales)
        if self.design is not None and (terms.norm_out or terms.parallel or terms.residual_scale != 1):
            raise ValueError("A design writes to its own state, so it takes no residual_scale, norm_out or parallel.")
        if terms.parallel and at.sublayers != 1:
            raise ValueError(
                "A parallel block has one wrapper. Wrap the sum of its sublayers once, and pass sublayers=1."
            )
        check_probability("drop_path", drop_path)
        if stream_dtype is not None and stream_dtype not in DTYPES:
            raise TypeError(f"stream_dtype must be a floating-point dtype such as torch.float32, got {stream_dtype!r}.")
        self.dim, self.stream_dtype = at.dim, stream_dtype
        self.ordering_name, self.awaits_scaling = name_of(ordering), terms.init_scale != 1
        # Older weights of such a wrapper may have had another scale, which `legacy` works out from the depth.
        self.deepnorm_depth = at.depth if ordering == "deepnorm" and at is not dim and residual_scale is None else None
        self.model_dtype: torch.dtype | None = at.dtype or torch.get_default_dtype()
        self.norm_in = at.norm() if terms.norm_in else None
        self.norm_branch = at.norm() if terms.norm_branch else None
        self.norm_out = at.norm(adds=True) if terms.norm_out else None
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.drop_path = nn.Dropout(drop_path) if drop_path else None
        self.gate = None if terms.gate is None else at.parameter(1)
        self.layer_scale = None if terms.layer_scale is None else at.parameter(at.dim)
        self.reset_parameters()
        claim([self])

    def forward(self, x: Tensor, sublayer: Tensor | Callable[..., Any], *, gate: Tensor | None = None) -> Any:
        """Run the sublayer inside its residual connection, and return the next state.

        Args:
            x: The tokens `[..., dim]`, or the state that the previous wrapper of a design returned.
            sublayer: A callable that takes the tokens. If it returns a tuple, list or dict, the first item is the
                branch, and you get the same container back with the next state in that place. You may pass the
                sublayer's precomputed output instead, unless the ordering changes x before the sublayer, as `pre` does.
            gate: Multiplies the branch instead of the wrapper's own gate. `gate=other.gate` shares ReZero's scalar
                between two wrappers. In a stack the block holds the shared scalar, so pass `gate=block.gate`.
        """
        tokens, kept = self.read(x, dtype_of=sublayer)
        result = calls.result_of(sublayer, tokens, may_be_precomputed=self.reads_x_unchanged)
        state = self.write(kept, calls.first_of(result), gate=gate)
        return calls.with_first(result, state)

    def _check_parallelized(self, x: Tensor, sublayer: Any) -> None:
        """A step that is made of DTensors keeps track itself, and one on plain tensors errs only in its gradients."""
        parameters, has_a_gate = list(self.parameters()), self.ordering.gate is not None  # Its block may hold that.
        if is_dtensor(x) and not (has_a_gate or has_a_state(self.design)) and all(map(is_dtensor, parameters)):
            return
        has_gradients = torch.is_grad_enabled() and (has_a_gate or len(parameters) > 0)
        check_parallelized(x, calls.modules_of(sublayer) if has_gradients else [])

    def read(self, state: Tensor, *, dtype_of: Any = None) -> tuple[Tensor, Kept]:
        """Run the first half of `forward`. Return the sublayer's input `[..., dim]`, and an object for `write`.

        Args:
            state: The tokens, or a design's state.
            dtype_of: The sublayer. With `stream_dtype`, its parameters decide the input's dtype. They also show
                tensor parallelism that lacks `blocks.parallelize`.
        """
        if self.split is None and is_distributed():
            self._check_parallelized(state, dtype_of)
        kept = self._keep(state)
        tokens = kept.x if (norm_in := self.norm_in) is None else norm_in(kept.x)
        if self.ordering.input_scale != 1:
            tokens = tokens * self.ordering.input_scale
        if self.stream_dtype is not None:
            tokens = _in_narrowest_dtype(tokens, self._dtype_sources(dtype_of))
        return tokens, kept

    def _keep(self, state: Tensor) -> Kept:
        if self.stream_dtype is not None:
            state = state.to(self.stream_dtype)
        if (design := self.design) is None:
            return Kept(state, None)
        state = _checked_state(state, self.dim)
        x, for_design = design(state) if _runs_as_a_module(design) else design.read(state)
        return Kept(x, for_design)

    def write(self, kept: Kept, branch: Tensor, *, gate: Tensor | None = None) -> Tensor:
        """Run the second half of `forward`. Add the sublayer's output, and return the next state.

        Args:
            kept: The second result of `read`.
            branch: The sublayer's output, of shape `[..., dim]`.
            gate: Multiplies the branch after its norm, instead of the wrapper's own gate. It broadcasts, so a gate for
                each sample of a branch `[batch, tokens, dim]` has the shape `[batch, 1, dim]`.
        """
        if not isinstance(kept, Kept):
            raise TypeError(f"kept must be the second result of read(), got {type(kept).__name__}.")
        x, design, norm_out = kept.x, self.design, self.norm_out
        branch = calls.checked_branch(branch, x, self.stream_dtype)
        if self.norm_branch is not None and not kept.is_branch_normalized:
            branch = self.norm_branch(branch)
        branch = self._weighted(branch, x, gate)
        if self.awaits_scaling and self.training and _would_train(branch):
            raise RuntimeError(UNSCALED)
        if design is not None:
            return (
                design(branch, kept.for_design) if _runs_as_a_module(design) else design.write(kept.for_design, branch)
            )
        if self.ordering.residual_scale != 1:
            x = self.ordering.residual_scale * x
        if norm_out is None:
            return x + branch
        return add_and_normalize(norm_out, x, branch)

    def each_stream(self, state: Tensor, function: Callable[..., Tensor], *earlier: Tensor) -> Tensor:
        """Do arithmetic between two wrappers, such as `a * x + b * x0`, in a way that works under a design too.

        Under an ordering with one stream this returns `function(state, *earlier)`. A design of parallel streams applies
        the function to each. `attnres` has none, and raises an error.

        Args:
            state: What this wrapper is about to read. A stack's last wrapper also takes the state that it returned.
            function: Maps tokens `[..., dim]` to tokens of the same shape.
            *earlier: States that earlier wrappers returned. The function gets the design's `summary` of each as a
                further argument, and plain tokens as they are.

        Examples:
            >>> first, second = (blocks.SublayerWrapper(64, "mhc", layer=0, depth=1, sublayer=n) for n in (0, 1))
            >>> x0 = torch.randn(2, 10, 64)
            >>> second.each_stream(first(x0, nn.Linear(64, 64)), lambda x: 0.9 * x + 0.1 * x0).shape
            torch.Size([2, 10, 4, 64])
        """
        if (design := self.design) is None or getattr(design, "is_first", False):
            return function(state, *earlier)
        summaries = [design.summary(own) if own.dim() == state.dim() else own for own in earlier]
        return design.each_stream(state, lambda tokens: function(tokens, *summaries))

    def _weighted(self, branch: Tensor, x: Tensor, gate: Tensor | None) -> Tensor:
        """What the normalized branch adds to the stream."""
        if self.dropout is not None:
            branch = self.dropout(branch)
        if self.drop_path is not None:
            kept = self.drop_path(_one_for_each_sample(branch))
            branch = branch * (kept if self.split is None else self.split.factor(self.split.agreed(kept), branch))
        if self.layer_scale is not None:  # Under autocast, the branch's own dtype could lose a small product.
            branch = self._factor(self.layer_scale, branch).to(x.dtype) * branch
        if self.ordering.branch_scale != 1:
            branch = self.ordering.branch_scale * branch
        given, own = self._factor(gate, branch), self._factor(self.gate, branch)
        return _gated(branch, given, own, self.ordering.gate is not None)

    def _factor(self, factor: Any, branch: Tensor) -> Any:
        return factor if self.split is None else self.split.factor(factor, branch)

    @property
    def reads_x_unchanged(self) -> bool:
        """Whether the sublayer's input is x itself, so that its output can be computed beforehand."""
        return self.ordering.input_scale == 1 and self.norm_in is None and self.design is None

    def _dtype_sources(self, sublayer: Any) -> list[Tensor | torch.dtype | None]:
        """They are looked up at each call, because casts and FSDP's mixed precision change them."""
        theirs = [own for module in calls.modules_of(sublayer) for own in module.parameters() if own.dtype in DTYPES]
        if theirs:
            return [*theirs, *self.parameters()]
        is_half = self.model_dtype in (torch.bfloat16, torch.float16)
        return [*self.parameters(), self.model_dtype if is_half else None]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every cast of a module comes through here. `model_dtype` follows, unless only a norm or design is cast."""
        if self.model_dtype is not None:
            self.model_dtype = fn(torch.empty(0, dtype=self.model_dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"ordering={state_dicts.described(self)}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state_dicts.write_record(self, destination, prefix)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *others)
        if self.deepnorm_depth is not None:
            from .legacy.deepnorm import take_older_scale

            take_older_scale(self, metadata)
        state_dicts.check_record(self, metadata.get(state_dicts.RECORD), prefix, unexpected=others[2])
        if any(key.startswith(prefix) for key in state) or not list(self.parameters()):
            self.awaits_scaling = False  # Loaded weights need none.

    def _after_transformers(self) -> None:
        if all(getattr(parameter, INITIALISED, False) for parameter in self.parameters()):  # It has loaded them.
            self.awaits_scaling = False
        super()._after_transformers()

    def reset_parameters(self) -> None:
        for parameter, start in (self.gate, self.ordering.gate), (self.layer_scale, self.ordering.layer_scale):
            if parameter is not None and start is not None:
                nn.init.constant_(parameter, start)

    def scale_init_(self, *weights: Tensor) -> None:
        """Multiply initial weights by the ordering's `init_scale`, in place. Of our orderings only `deepnorm` has one.

        Such a wrapper refuses to train until you have called this or `load_state_dict`. A weight is scaled once: a
        second call changes it only if it has been drawn anew.

        Args:
            *weights: The sublayer's value, output or feed-forward weights, or slices of them.
        """
        if self.ordering.init_scale != 1:
            for weight in weights:
                scale_once(weight, [self.ordering.init_scale] * len(torch.atleast_1d(weight)))
            self.awaits_scaling = any(weight.is_meta for weight in weights)


def _would_train(branch: Any) -> bool:
    return not isinstance(branch, Tensor) or (branch.requires_grad and not branch.is_meta)  # A tracer cannot tell.


def _runs_as_a_module(design: Design) -> bool:
    """A subclass may use `forward` for something else."""
    return type(design).forward is Design.forward or hasattr(design, "_twin")


# These depend on what a value turns out to be, so `symbolic_trace` records them as calls.
@torch.fx.wrap
def _checked_state(state: Tensor, dim: int) -> Tensor:
    if not isinstance(state, Tensor):
        raise TypeError(f"A design's input and state must be one torch.Tensor, got {type(state).__name__}.")
    if not torch.jit.is_tracing() and state.shape[-1:] != (dim,):
        raise ValueError(f"A design's input and state must be [..., {dim}], got {tuple(state.shape)}.")
    return state


@torch.fx.wrap
def _in_narrowest_dtype(tokens: Tensor, sources: list[Any]) -> Tensor:
    """A half model may keep its norms or adapters in float32, so the narrowest dtype is the one it computes in."""
    dtypes = [source.dtype if isinstance(source, Tensor) else source for source in sources]
    for itemsize in 2, 4, 8:
        for dtype in dtypes:
            if dtype in DTYPES and dtype.itemsize == itemsize:
                return tokens.to(dtype)
    return tokens


@torch.fx.wrap
def _one_for_each_sample(branch: Tensor) -> Tensor:
    samples = branch.size(0) if branch.dim() > 1 else 1
    return torch.ones(samples, *[1] * (branch.dim() - 1), dtype=branch.dtype, device=branch.device)


@torch.fx.wrap
def _gated(branch: Tensor, given: Tensor | None, own: Tensor | None, needs_gate: bool = False) -> Tensor:
    gate = own if given is None else given
    if gate is None and needs_gate:
        raise ValueError("This wrapper shares its gate, which its block holds. Pass it: gate=block.gate.")
    if gate is None:
        return branch
    gated = (gate.to(branch.dtype) if isinstance(gate, Tensor) else gate) * branch
    if not (torch.jit.is_tracing() or branch.is_nested) and gated.shape != branch.shape:
        raise ValueError(f"gate must broadcast to the branch, {tuple(branch.shape)}, got {tuple(gate.shape)}.")
    return gated

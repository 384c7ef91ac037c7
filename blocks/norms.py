"""Norm modules. Those with a namesake in PyTorch subclass it for parameter handling only, because weight-decay and
initialisation code finds norms with `isinstance`; every forward pass is ours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .checks import BACKENDS, check_choice, check_count, check_eps, check_finite, check_flag, check_memory, not_a_tensor
from .functional import layer_norm, post_norm_residual, post_rms_residual, rms_norm
from .initialising import Initialising, claim
from .interop import whole_features


class _Norm(Initialising):
    """What LayerNorm and RMSNorm share."""

    weight: Any
    memory_efficient = False  # A module that `convert` made never ran `__init__`.

    @property
    def gamma(self) -> Tensor | None:
        return self.weight

    @property
    def beta(self) -> Tensor | None:
        return getattr(self, "bias", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("gamma", "beta"):
            raise AttributeError(f"{name} is a read-only alias. Set {'weight' if name == 'gamma' else 'bias'}.")
        super().__setattr__(name, value)

    def _finish_building(self, backend: str, memory_efficient: bool) -> None:
        check_choice("backend", backend, BACKENDS)
        check_flag("memory_efficient", memory_efficient)
        self.backend, self.memory_efficient = backend, memory_efficient
        claim([self])


class LayerNorm(_Norm, nn.LayerNorm):
    """A replacement for `nn.LayerNorm` that computes `weight * (x - mean) / sqrt(var + eps) + bias` with our kernel.

    `norm(x)` maps `[..., *normalized_shape]` to the same shape. The class is a subclass of `nn.LayerNorm`, and loads
    its checkpoints. `gamma` and `beta` are read-only aliases of `weight` and `bias`.

    Args:
        normalized_shape: The number of features, or the sizes of several last axes that are normalized together.
        eps: A small positive number that is added to the variance.
        elementwise_affine: Whether the norm has learned parameters.
        bias: Whether those include a shift beside the gain.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> blocks.LayerNorm(64)(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
        memory_efficient: bool = False,
    ) -> None:
        check_flag("elementwise_affine", elementwise_affine)
        check_flag("bias", bias)
        super().__init__(_as_shape(normalized_shape), check_eps(eps), elementwise_affine, bias, device, dtype)
        self._finish_building(backend, memory_efficient)

    def forward(self, input: Tensor) -> Tensor:
        x, weight, bias = flattened(self.normalized_shape, input, self.weight, self.bias)
        y = layer_norm(x, weight, bias, self.eps, backend=self.backend, memory_efficient=self.memory_efficient)
        return unflattened(self.normalized_shape, y)


class RMSNorm(_Norm, nn.RMSNorm):
    """A replacement for `nn.RMSNorm` that computes `weight * x / sqrt(mean(x^2) + eps)` with our kernel.

    `norm(x)` maps `[..., *normalized_shape]` to the same shape. The class is a subclass of `nn.RMSNorm`, and loads its
    checkpoints. `gamma` is a read-only alias of `weight`.

    Args:
        normalized_shape: The number of features, or the sizes of several last axes that are normalized together.
        eps: A small positive number that is added to the mean square. None is PyTorch's default: the machine
            epsilon of float64 for a float64 input, and that of float32 for any other.
        elementwise_affine: Whether the norm has a learned gain.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> blocks.RMSNorm(64)(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
        memory_efficient: bool = False,
    ) -> None:
        check_flag("elementwise_affine", elementwise_affine)
        eps = None if eps is None else check_eps(eps)
        super().__init__(_as_shape(normalized_shape), eps, elementwise_affine, device, dtype)
        self._finish_building(backend, memory_efficient)

    def forward(self, x: Tensor) -> Tensor:
        x, weight = flattened(self.normalized_shape, x, self.weight)
        y = rms_norm(x, weight, self.eps, backend=self.backend, memory_efficient=self.memory_efficient)
        return unflattened(self.normalized_shape, y)


class PostNormResidual(LayerNorm):
    """The original Transformer's Add & Norm, `LayerNorm(x + sublayer_output)`, computed in one pass.

    `norm(x, sublayer_output)` takes two tensors of one shape, `[..., dim]`, and returns a third of that shape. The
    class is a subclass of `LayerNorm` with the same parameters, so it loads the checkpoint of an `nn.LayerNorm`.

    Args:
        dim: The number of features of a token.
        eps: A small positive number that is added to the variance.
        elementwise_affine: Whether the norm has learned parameters.
        bias: Whether those include a shift beside the gain.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        backend: `"auto"`, `"fused"` (our kernel or an error) or `"reference"` (plain tensor operations).
        memory_efficient: Whether to save the output for the backward pass instead of the input, where that is as
            accurate. You may then not change the output in place.

    Examples:
        >>> x, feed_forward = torch.randn(2, 10, 64), nn.Linear(64, 64)
        >>> blocks.PostNormResidual(64)(x, feed_forward(x)).shape
        torch.Size([2, 10, 64])
    """

    is_given_the_sum = False  # See `add_and_normalize`.

    def __init__(
        self,
        dim: int,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(
            dim, eps, elementwise_affine, bias, device, dtype, backend=backend, memory_efficient=memory_efficient
        )

    def forward(self, x: Tensor, sublayer_output: Tensor | None = None) -> Tensor:
        if sublayer_output is None and self.is_given_the_sum:
            return super().forward(x)
        x, weight, bias, s = flattened(self.normalized_shape, x, self.weight, self.bias, sublayer_output)
        y = post_norm_residual(
            x, s, weight, bias, self.eps, backend=self.backend, memory_efficient=self.memory_efficient
        )
        return unflattened(self.normalized_shape, y)


class PostRMSResidual(RMSNorm):
    """RMSNorm(x + sublayer_output) in one pass."""

    is_given_the_sum = False

    def forward(self, x: Tensor, sublayer_output: Tensor | None = None) -> Tensor:
        if sublayer_output is None and self.is_given_the_sum:
            return super().forward(x)
        s: Any = sublayer_output
        return post_rms_residual(
            x, s, self.weight, self.eps, backend=self.backend, memory_efficient=self.memory_efficient
        )


ADDING = PostNormResidual, PostRMSResidual


def add_and_normalize(norm: Any, x: Tensor, branch: Tensor) -> Tensor:
    """norm(x + branch) for any module, in one pass if the module itself can add.

    Such a module refuses x alone, or a tool that repeats a call with only the first input, as Opacus does, would go
    silently wrong. That is lifted if it lies inside another module, which may pass on only one input.
    """
    if isinstance(norm, ADDING):
        return norm(x, branch)
    for inner in norm.modules() if isinstance(norm, nn.Module) else ():
        if isinstance(inner, ADDING) and not inner.is_given_the_sum:
            inner.is_given_the_sum = True
    return norm(x + branch)


class ZeroCenteredNorm(Initialising):
    """(1 + weight) * x / sqrt(mean(x^2) + eps), as in Gemma.

    Neither its type nor its name says RMSNorm, or initialisers would fill the weight with ones and double the gain.
    """

    def __init__(self, dim: int, eps: float, device: Any, dtype: Any, *, backend: str, memory_efficient: bool) -> None:
        super().__init__()
        self.eps, self.backend, self.memory_efficient = eps, backend, memory_efficient
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(
            x, one_plus(self.weight), self.eps, backend=self.backend, memory_efficient=self.memory_efficient
        )


@torch.fx.wrap
def one_plus(weight: Tensor) -> Tensor:
    check_memory(weight=weight)
    return 1 + weight.to(torch.promote_types(weight.dtype, torch.float32))  # A half type would lose a small weight.


@dataclass(frozen=True, kw_only=True)
class DyT:
    """Options for Dynamic Tanh, `weight * tanh(alpha * x) + bias`, which stands in for a norm (arXiv 2503.10622).

    Pass an instance as `norm=`. The modules built from it map `[..., dim]` to the same shape. `norm="dyt"` is `DyT()`.

    Args:
        alpha: The value at which the learned scalar `alpha` starts.

    Examples:
        >>> blocks.SublayerWrapper(64, "pre", norm=blocks.DyT(alpha=0.75)).norm_in.alpha.item()
        0.75
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        check_finite("alpha", self.alpha)


class DynamicTanh(Initialising):
    """weight * tanh(alpha * x) + bias, a stand-in for a norm that takes no statistics (arXiv 2503.10622)."""

    def __init__(self, dim: int, bias: bool, device: Any, dtype: torch.dtype | None, start: float) -> None:
        super().__init__()
        self.start = start
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(dim, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.start)
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.weight * torch.tanh(self.alpha * x)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


FORMULAS = {LayerNorm: "layer", RMSNorm: "rms", ZeroCenteredNorm: "rms1p", DynamicTanh: "dyt"}
"""Our norms, and the names under which `norm=` takes them."""


def formula_of(norm: Any) -> str | None:
    """None for a class whose formula we do not know."""
    ours = (name for kind, name in FORMULAS.items() if isinstance(norm, kind))
    return next(ours, {nn.LayerNorm: "layer", nn.RMSNorm: "rms"}.get(type(norm)))


def _as_shape(normalized_shape: int | Sequence[int]) -> list[int]:
    shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
    check_count("The number of axes in normalized_shape", len(shape))
    for size in shape:
        check_count("The number of features", size)
    return shape


def flattened(shape: tuple[int, ...], x: Tensor, weight: Tensor | None, *others: Tensor | None) -> Any:
    """The tensors with the axes of `shape` as one, which is how the functions take them."""
    if len(shape) == 1 and weight is not None:  # The functions compare x with the weight.
        return x, weight, *others
    return _flattened(shape, x, weight, *others)


def unflattened(shape: tuple[int, ...], y: Tensor) -> Tensor:
    return y if len(shape) == 1 else _unflattened(shape, y)


@torch.fx.wrap
def _flattened(shape: tuple[int, ...], *tensors: Any) -> list[Any]:
    axes = len(shape)
    for tensor in (own for own in tensors if own is not None):
        if not isinstance(tensor, Tensor):
            raise not_a_tensor("Each input", tensor)
        check_memory(tensor=tensor)
        if not torch.jit.is_tracing():
            trailing = tuple(tensor.size(axis) for axis in range(-min(axes, tensor.dim()), 0))
            if trailing != tuple(shape):
                raise ValueError(
                    f"The last axes of each input must be {tuple(shape)}, got {trailing}. Features go last."
                )
    return [own if own is None or axes == 1 else whole_features(own, axes).flatten(-axes) for own in tensors]


@torch.fx.wrap
def _unflattened(shape: tuple[int, ...], y: Tensor) -> Tensor:
    # This gathers a DTensor's gradient too, which PyTorch 2.10 could not flatten otherwise.
    return whole_features(y.unflatten(-1, shape), len(shape))

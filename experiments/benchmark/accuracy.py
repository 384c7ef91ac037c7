"""Errors against exact arithmetic, in machine epsilons of the sizes that docs/speed.md names."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from decimal import Decimal, localcontext

import torch
from torch import Tensor

Norm = Callable[[Tensor, Tensor, Tensor], Tensor]


def token_errors(
    norm: Norm, token: Tensor, weight: Tensor, bias: Tensor, upstream: Tensor, eps: float, center: bool = True
) -> tuple[float, float]:
    """The largest error of `norm(token, weight, bias)` and of its input gradient, by 100-digit arithmetic."""
    token = token.detach().requires_grad_()
    output = norm(token, weight, bias)
    (gradient,) = torch.autograd.grad(output, token, upstream)
    limits = torch.finfo(output.dtype)
    columns = Counter(zip(*(t.tolist() for t in (token, weight, bias, upstream, output, gradient)), strict=True))
    with localcontext(prec=100):
        z, w, b, g, found_output, found_gradient = ([Decimal(v) for v in row] for row in zip(*columns, strict=True))

        def mean(values: list[Decimal]) -> Decimal:
            return sum((v * n for v, n in zip(values, columns.values(), strict=True)), Decimal()) / len(token)

        def error(found: list[Decimal], exact: list[Decimal], size: Decimal) -> float:
            if _largest(exact) > limits.max:  # Nothing is promised for a result that does not fit.
                return 0.0
            if not all(value.is_finite() for value in found):
                return math.inf
            worst = _largest([value - truth for value, truth in zip(found, exact, strict=True)])
            return float(worst / max(size, smallest) / Decimal(limits.eps))

        if center:
            z = [value - z[0] for value in z]
            offset = mean(z)
            z = [value - offset for value in z]
        rstd = 1 / (mean([value * value for value in z]) + Decimal(eps)).sqrt()
        smallest = Decimal(limits.tiny) * max(rstd, Decimal(1))
        unit = [value * rstd for value in z]
        grad_unit = [a * c for a, c in zip(w, g, strict=True)]
        along_ones = mean(grad_unit) if center else 0
        along_unit = mean([a * c for a, c in zip(grad_unit, unit, strict=True)])
        exact_output = [u * a + c for u, a, c in zip(unit, w, b, strict=True)]
        exact_gradient = [rstd * (a - along_ones - u * along_unit) for a, u in zip(grad_unit, unit, strict=True)]
        return (
            error(found_output, exact_output, _largest(w) * max(_largest(unit), smallest) + _largest(b)),
            error(found_gradient, exact_gradient, rstd * _largest(grad_unit) * max(_largest(unit), Decimal(1))),
        )


def parameter_errors(
    norm: Norm, dtype: torch.dtype, center: bool = True, tokens: int = 262144, width: int = 32
) -> list[float]:
    """The errors of the weight's gradient and, with `center`, the bias's, on random tokens and with eps 1e-5."""
    x, upstream, values, exact = _parameter_case(dtype, center, tokens, width)
    parameters = list(values.clone().requires_grad_())
    found = torch.autograd.grad(norm(x, *parameters), parameters if center else parameters[:1], upstream)
    pairs = zip(found, exact, strict=False)
    return [((own - truth).abs().max() / truth.abs().max()).item() / torch.finfo(dtype).eps for own, truth in pairs]


@functools.lru_cache(2)  # The exact sums take longer than any norm.
def _parameter_case(dtype: torch.dtype, center: bool, tokens: int, width: int) -> tuple[Tensor, ...]:
    """The tokens, the upstream gradient, the two parameters, and their exact gradients."""
    generator = torch.Generator().manual_seed(0)
    x, upstream = torch.randn(2, tokens, width, generator=generator, dtype=torch.float64)
    shrink = 2**-4 if dtype == torch.float16 else 1  # Or the bias's gradient would not fit.
    x, upstream = x.to(dtype), ((upstream + 0.5) * shrink).to(dtype)
    z = x.double()
    if center:
        z = z - z.mean(-1, keepdim=True)
    terms = upstream.double() * z / (z.square().mean(-1, keepdim=True) + 1e-5).sqrt(), upstream.double()
    sums = [[math.fsum(column.data) for column in summands.T.contiguous().numpy()] for summands in terms]
    parameters = torch.randn(2, width, generator=generator).to(dtype)
    return x, upstream, parameters, torch.tensor(sums, dtype=torch.float64)


def hard_tokens() -> dict[str, Tensor]:
    """float32 tokens on which common implementations lose digits."""
    noise = torch.randn(768, generator=torch.Generator().manual_seed(0))
    almost_constant = torch.full((768,), 1000000.1)
    almost_constant[0] = almost_constant[0].nextafter(torch.tensor(math.inf))
    return {
        "ordinary": noise,
        "offset 1e6": noise + 1e6,
        "scale 1e19": noise * 1e19,
        "constant 1e30": torch.full((768,), 1e30),
        "40000 to 40003": torch.arange(40000.0, 40004.0),
        "one step from constant": almost_constant,
    }


def _largest(values: list[Decimal]) -> Decimal:
    return max(map(abs, values))

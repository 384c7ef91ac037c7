"""`experiment=toy`: eight tokens through one Add & Norm, with every number checked."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from blocks import Ordering, SublayerWrapper, final_norm

from .command import user_code
from .command.identity import claim
from .display import literal, png, print_table
from .settings import Choice, ToySettings
from .store import files, ownership

OFFSETS = [0.0, 5.0, -3.0, 20.0, -12.0, 1.0, 8.0, 2.0]
SCALES = [1.0, 0.5, 3.0, 2.0, 6.0, 0.1, 10.0, 0.002]  # The last token's variance is near eps.
FEATURES, SHOWN = 6, 2
Token = list[float]


def sublayer(x: Tensor) -> Tensor:
    """A fixed function of each token alone. It keeps a nearly constant token nearly constant."""
    return 0.5 * torch.sin(x.roll(1, -1)) + 0.25 * x.flip(-1)


def branch_factor(terms: Ordering) -> float:
    """What multiplies the branch before any training."""
    return math.prod(factor for factor in (terms.branch_scale, terms.gate, terms.layer_scale) if factor is not None)


def oracle(x: Token, terms: Ordering, choice: Choice, eps: float) -> Token:
    """The same step in plain Python, one number at a time."""

    def norm(token: Token, present: bool) -> Token:
        if not present:
            return token
        if choice.name == "dyt":
            return [math.tanh(choice.arguments["alpha"] * value) for value in token]
        mean = math.fsum(token) / len(token) if choice.name == "layer" else 0.0
        variance = math.fsum((value - mean) ** 2 for value in token) / len(token)
        return [(value - mean) / math.sqrt(variance + eps) for value in token]

    inner = [terms.input_scale * value for value in norm(x, terms.norm_in)]
    branch = norm([0.5 * math.sin(inner[j - 1]) + 0.25 * inner[-1 - j] for j in range(len(x))], terms.norm_branch)
    factor = branch_factor(terms)
    return norm([terms.residual_scale * a + factor * b for a, b in zip(x, branch, strict=True)], terms.norm_out)


@torch.no_grad()
def run(settings: ToySettings, folder: Path) -> None:
    eps, name = settings.toy.eps, f"{settings.ordering.name}/{settings.norm.name}"
    torch.manual_seed(settings.seed)
    x = (torch.tensor(OFFSETS)[:, None] + torch.tensor(SCALES)[:, None] * torch.randn(len(OFFSETS), FEATURES)).double()

    def wrap(ordering: Any, norm: Any) -> SublayerWrapper:
        alone: dict[str, Any] = {"layer": 0, "depth": 1, "sublayer": 0, "sublayers": 1}
        if ordering == "deepnorm":  # Its constants are those of a block with two sublayers, as in its paper.
            alone["sublayers"] = 2
        return SublayerWrapper(FEATURES, ordering, norm, eps=eps, dtype=torch.float64, **alone)

    ordering, norm = user_code.build(settings.ordering), user_code.build(settings.norm)
    wrapper = wrap(ordering, norm)
    if wrapper.design is not None:  # Its state is no tokens until the stack ends.
        end = final_norm(FEATURES, ordering, norm, eps=eps, depth=1, sublayers=1, dtype=torch.float64)

    def step(wrapper: SublayerWrapper, x: Tensor) -> Tensor:
        if wrapper.design is not None:
            return end(wrapper(x, sublayer))
        return wrapper(x, sublayer(x) if wrapper.reads_x_unchanged else sublayer)

    claim(folder, settings)
    stages, y = _traced(wrapper, x, step)
    summed = stages.get("sum", y)
    others_perturbed = x + torch.randn_like(x)
    others_perturbed[SHOWN] = x[SHOWN]
    post = step(wrap("post", "layer"), x)
    result: dict[str, Any] = {
        "ordering": settings.ordering.name,
        "norm": settings.norm.name,
        "eps": eps,
        "max_oracle_error": None,
        "change_when_others_perturbed": (step(wrapper, others_perturbed) - y)[SHOWN].abs().max().item(),
        "distance_from_post_ln": {
            f"{ordering}/{norm}": (step(wrap(ordering, norm), x) - post).abs().max().item()
            for ordering, norm in (("pre", "layer"), ("post", "rms"))
        },
        "input": x.tolist(),
        "output": y.tolist(),
        "output_mean": y.mean(-1).tolist(),
        "output_variance": y.var(-1, correction=0).tolist(),
        "predicted_variance": None,
    }
    if settings.norm.is_ours and wrapper.design is None:
        exact = [oracle(token, wrapper.ordering, settings.norm, eps) for token in x.tolist()]
        result["max_oracle_error"] = (y - torch.tensor(exact, dtype=torch.float64)).abs().max().item()
        if wrapper.ordering.norm_out and settings.norm.name != "dyt":
            variance = summed.var(-1, correction=0)
            divisor = variance if settings.norm.name == "layer" else summed.square().mean(-1)
            result["predicted_variance"] = (variance / (divisor + eps)).tolist()
    files.write_result(folder, result)
    before = ("before the norm (x + sublayer)", summed) if "sum" in stages else ("before (x)", x)
    ownership.write_listed(folder, {"toy.png": png(_plot(name, dict([before, ("after", y)])))})

    if "sum" in stages and settings.norm.name == "layer":
        stages["sum - mean"] = summed - summed.mean(-1, keepdim=True)
    _print(name, stages | {"output": y}, before[1], result)
    print(f"Results: {folder} (toy.png, result.json)")


def _traced(wrapper: SublayerWrapper, x: Tensor, step: Callable[..., Tensor]) -> tuple[dict[str, Tensor], Tensor]:
    """The values on the way to the output, and the output."""
    terms, stages = wrapper.ordering, {"x": x}
    inner = x
    if wrapper.design is not None:
        inner = stages["read"] = wrapper.design.read(x)[0]
    if wrapper.norm_in is not None:
        inner = stages["norm(read)" if "read" in stages else "norm(x)"] = wrapper.norm_in(inner)
    branch = stages["sublayer"] = sublayer(inner * terms.input_scale)
    if wrapper.norm_branch is not None:
        branch = stages["norm(sublayer)"] = wrapper.norm_branch(branch)
    if wrapper.norm_out is not None:
        stages["sum"] = terms.residual_scale * x + branch_factor(terms) * branch
    return stages, step(wrapper, x)


def _print(name: str, stages: dict[str, Tensor], before: Tensor, result: dict[str, Any]) -> None:
    rows = []
    for stage, values in stages.items():
        token = values[SHOWN]
        rows.append([stage, *(f"{v:z7.3f}" for v in (*token.tolist(), token.mean(), token.std(correction=0)))])
    print_table(f"Token {SHOWN} through {name}", ["", *map(str, range(FEATURES)), "mean", "std"], rows)
    columns = {
        "mean before": before.mean(-1).tolist(),
        "variance before": before.var(-1, correction=0).tolist(),
        "mean after": result["output_mean"],
        "variance after": result["output_variance"],
        "predicted": result["predicted_variance"],
    }
    columns = {title: values for title, values in columns.items() if values}
    rows = [
        [str(index), *(f"{v:z10.6f}" for v in row)] for index, row in enumerate(zip(*columns.values(), strict=True))
    ]
    formula = ", with the predicted var / (var + eps)" if "predicted" in columns and name.endswith("/layer") else ""
    print_table(f"Every token{formula}", ["token", *columns], rows)
    measurements = {
        "error against plain Python": result["max_oracle_error"],
        f"change in token {SHOWN} when all others change": result["change_when_others_perturbed"],
        "pre-LN's distance from post-LN": result["distance_from_post_ln"]["pre/layer"],
        "RMSNorm's distance from post-LN": result["distance_from_post_ln"]["post/rms"],
    }
    rows = [[title, f"{value:.3g}"] for title, value in measurements.items() if value is not None]
    print_table("Measurements", ["", "largest"], rows)


def _plot(name: str, stages: dict[str, Tensor]) -> Figure:
    figure = Figure((9, 3.8), layout="constrained")
    figure.suptitle(literal(f"Each token before and after {name}"))
    means, deviations = figure.subplots(1, 2)
    for (label, values), marker in zip(stages.items(), "os", strict=True):
        means.plot(values.mean(-1), marker, label=label)
        deviations.plot(values.std(-1, correction=0), marker)
    means.set(xlabel="token", title="mean")
    deviations.set(xlabel="token", title="population standard deviation", yscale="log")
    for panel in means, deviations:
        panel.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure

"""What `blocks.rewire` does for the models of other libraries: which it takes, what it costs, and what it changes."""

import copy
import pydoc_data.topics
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import blocks

from ..display import listed, print_table, progress
from ..errors import require_transformers
from ..settings import Benchmark
from . import families, other_models
from .processes import in_fresh_process
from .survey import WORKS, survey, survey_others
from .timing import median_seconds

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
DESIGNS = "hc", "mhc", "attnres"


def run(grid: Benchmark) -> dict[str, Any]:
    require_transformers("this table")
    outcomes = survey(progress("Families", families.every_family()))
    _print_outcomes("families of language models under mhc, attnres and post", outcomes)
    others = survey_others(progress("Other models", other_models.installed()))
    _print_outcomes("vision, audio, vision-language and diffusion models under hc and mhc", others)
    if skipped := [name for name in other_models.MODELS if name not in others]:
        libraries = sorted({other_models.MODELS[name].library for name in skipped})
        print(f"Skipped: {listed(skipped)}. To include them, run `pip install {' '.join(libraries)}`.")

    ratios = {width: in_fresh_process(step_ratio, grid, width, threads=1) for width in (32, 256)}
    title = "A Llama's training step when it is rewired to its own ordering, over its old step"
    print_table(title, ["width", "ratio"], [[width, f"{ratio:.3f}"] for width, ratio in ratios.items()])

    losses = {dtype: pretrained_losses(getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
    rows = [[dtype, *(f"{loss:.4f}" for loss in own.values())] for dtype, own in losses.items()]
    print_table(f"The loss of {PRETRAINED} in nats, before any training", ["", *losses["float32"]], rows)
    return {"families": outcomes, "other_models": others, "step_ratios": ratios, "losses": losses}


def _print_outcomes(title: str, outcomes: dict[str, str]) -> None:
    by_outcome = defaultdict(list)
    for name, outcome in outcomes.items():
        by_outcome[outcome].append(name)
    rows = [[len(own), outcome, "" if outcome == WORKS else ", ".join(own)] for outcome, own in by_outcome.items()]
    print_table(f"{len(outcomes)} {title}", ["count", "outcome", ""], sorted(rows, reverse=True))


def step_ratio(grid: Benchmark, width: int) -> float:
    """For four blocks and 512 float32 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 8 * width // 3, "num_attention_heads": 4}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=128, num_hidden_layers=4, use_cache=False, **sizes)).to(grid.device)
    ids = torch.randint(128, (16, 32), device=grid.device)

    def training_step(model: Any) -> Any:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()

        return step

    steps = {"plain": training_step(plain), "rewired": training_step(blocks.rewire(copy.deepcopy(plain), "pre"))}
    seconds = median_seconds(steps, 10 * grid.rounds, torch.device(grid.device), seconds_each=grid.rounds)
    return seconds["rewired"] / seconds["plain"]


def pretrained_batch() -> Tensor:
    """Four rows of 128 tokens, from some English that Python comes with."""
    from transformers import AutoTokenizer

    text = " ".join(pydoc_data.topics.topics["types"].split())[:5000]
    return AutoTokenizer.from_pretrained(PRETRAINED)(text, return_tensors="pt").input_ids[0, :512].view(4, 128)


@torch.no_grad()
def pretrained_losses(dtype: torch.dtype, orderings: tuple[str, ...] = (*DESIGNS, "post")) -> dict[str, float]:
    from transformers import AutoModelForCausalLM

    plain, ids = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=dtype), pretrained_batch()
    losses = {"as it is": plain(ids, labels=ids).loss.item()}
    for ordering in orderings:
        losses[ordering] = blocks.rewire(copy.deepcopy(plain), ordering)(ids, labels=ids).loss.item()
    return losses

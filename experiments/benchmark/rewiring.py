"""What `blocks.rewire` does for the models of transformers: which it takes, what it costs, and what it changes."""

import copy
import logging
import pydoc_data.topics
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

import blocks

from ..display import print_table, progress
from ..errors import require_transformers
from ..settings import Benchmark
from . import families
from .processes import in_fresh_process
from .timing import median_seconds

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
DESIGNS = "hc", "mhc", "attnres"
WORKS = "rewired"


def run(grid: Benchmark) -> dict[str, Any]:
    require_transformers("this table")
    outcomes = survey(progress("Families", families.every_family()))
    by_outcome = defaultdict(list)
    for family, outcome in outcomes.items():
        by_outcome[outcome].append(family)
    rows = [[len(own), outcome, "" if outcome == WORKS else " ".join(own)] for outcome, own in by_outcome.items()]
    print_table(f"{len(outcomes)} families under mhc and attnres", ["count", "outcome", ""], sorted(rows, reverse=True))

    ratios = {width: in_fresh_process(step_ratio, grid, width, threads=1) for width in (32, 256)}
    title = "A Llama's training step when it is rewired to its own ordering, over its old step"
    print_table(title, ["width", "ratio"], [[width, f"{ratio:.3f}"] for width, ratio in ratios.items()])

    losses = {dtype: pretrained_losses(getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
    rows = [[dtype, *(f"{loss:.4f}" for loss in own.values())] for dtype, own in losses.items()]
    print_table(f"The loss of {PRETRAINED} in nats, before any training", ["", *losses["float32"]], rows)
    return {"families": outcomes, "step_ratios": ratios, "losses": losses}


def survey(names: Any) -> dict[str, str]:
    """For each family that shrinks: that it is rewired, why it is refused, or what is wrong."""
    import transformers

    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)  # Hundreds of configs complain of their small sizes.
    try:
        with warnings.catch_warnings(action="ignore"):
            return {family: _outcome(model) for family, model in families.those_that_shrink(names)}
    finally:
        transformers.logging.set_verbosity(verbosity)


def _outcome(plain: Any) -> str:
    ids = torch.randint(3, families.VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
    decodes, trained = _decodes_from_its_cache(plain, ids), _trained_parameters(copy.deepcopy(plain), ids)
    for design in "mhc", "attnres":
        model = copy.deepcopy(plain)
        try:
            blocks.rewire(model, design)
        except ValueError as refusal:
            is_unchanged = repr(model) == repr(plain) and torch.equal(_logits(model, ids), _logits(plain, ids))
            reason = str(refusal).partition(": ")[2].partition(". ")[0].rstrip(".")
            return f"refused: {reason}" if is_unchanged else "WRONG: refused, but changed"
        new = {name for name, _ in model.named_parameters() if ".rewiring." in name}
        for name in new:  # As they start, the designs would pass with a wrong wiring too.
            model.get_parameter(name).detach().add_(torch.randn_like(model.get_parameter(name)), alpha=0.1)
        try:
            if decodes and not _decodes_from_its_cache(model, ids):
                return f"WRONG: under {design}, its cache gives other logits"
            if trained and not trained | new <= _trained_parameters(model, ids):
                return f"WRONG: under {design}, a parameter gets no gradient"
        except Exception as error:
            return f"WRONG: under {design}, {type(error).__name__}"
    if not trained:
        return "rewired; the plain model does not train either"
    return WORKS if decodes else "rewired; the plain model does not decode from a cache either"


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids, use_cache=False).logits


def _decodes_from_its_cache(model: Any, ids: Tensor) -> bool:
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    try:
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)
    except Exception:  # A model's code may raise anything.
        return False
    whole = _logits(model, generated.sequences[:, :-1])[:, -3:]
    return torch.allclose(torch.stack(generated.logits, 1), whole.float(), rtol=1e-3, atol=1e-3)


def _trained_parameters(model: Any, ids: Tensor) -> set[str]:
    """Those that get a finite gradient in training mode. Experts are left out, since few tokens do not reach all."""
    try:
        model.train()(input_ids=ids, use_cache=False).logits.logsumexp(-1).mean().backward()
    except Exception:
        return set()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if "expert" not in name}
    return {name for name, gradient in gradients.items() if gradient is not None and gradient.isfinite().all()}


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

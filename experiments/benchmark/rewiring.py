"""What `blocks.rewire` itself adds to a training step."""

import copy
from typing import Any

import torch

import blocks

from ..display import print_table
from ..errors import require_transformers
from ..settings import Benchmark
from .processes import in_fresh_process
from .timing import median_seconds


def run(grid: Benchmark) -> dict[str, Any]:
    require_transformers("this table")
    ratios = {width: in_fresh_process(step_ratio, grid, width, threads=1) for width in (32, 256)}
    title = "A Llama's training step when it is rewired to its own ordering, over its old step"
    print_table(title, ["width", "ratio"], [[width, f"{ratio:.3f}"] for width, ratio in ratios.items()])
    return {"step_ratios": ratios}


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

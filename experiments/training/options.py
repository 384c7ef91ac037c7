"""The type and range of each option of a training run. Their usual values are in `configs/training.yaml`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..schema import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]
Depth = Annotated[int, Field(ge=1, le=2048)]
"""Twice that of the deepest published Transformers. Building a model takes time before its memory runs out."""
NonNegative = Annotated[float, Field(ge=0)]


class Model(Section):
    dim: PositiveInt
    heads: PositiveInt
    depth: Depth
    ff_dim: PositiveInt | None
    parameters: PositiveInt | None
    activation: Literal["relu", "gelu", "swiglu"]
    positions: Literal["learned", "rotary"]
    rotary_base: Annotated[float, Field(ge=1)]
    init: Literal["xavier", "normal", "gpt2"]
    embed_std: PositiveFloat
    bias: bool
    tie_head: bool
    qk_norm: bool
    dropout: Fraction
    eps: PositiveFloat
    backend: Literal["auto", "fused", "reference"]


class Optim(Section):
    name: Literal["adamw", "muon"]
    lr: PositiveFloat
    warmup_steps: NonNegativeInt
    schedule: Literal["cosine", "linear"]
    hold_fraction: Fraction
    final_lr_fraction: NonNegative
    betas: tuple[Fraction, Fraction]
    weight_decay: NonNegative
    clip: PositiveFloat | None
    design_lr_scale: NonNegative


class Trainer(Section):
    max_steps: PositiveInt
    evaluations: PositiveInt
    diagnostics: bool
    accelerator: Literal["cpu", "cuda", "gpu"]
    devices: Annotated[int, Field(ge=1, le=1024)]
    precision: Literal["32-true", "bf16-mixed"]
    compile: bool
    threads: Annotated[int, Field(ge=1, le=1024)] | None
    checkpoint_seconds: NonNegative
    keep_checkpoints: bool
    time_budget: PositiveFloat | None = None
    timed_steps: PositiveInt | None = None
    """`compare.equal=time` sets these two: the seconds that a run may train, and the steps that fit into them."""

"""The type and range of every config key. Defaults are in the YAML files."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt

from blocks import DyT
from blocks.streams import DESIGNS

from .data.options import Data
from .schema import Section
from .training.options import Depth, Model, Optim, Trainer

USER_GROUPS = ("ordering", "norm", "architecture")
"""The groups in which a user's own code can stand."""
ARCHITECTURE_KEYWORDS = ("vocabulary_size", "context", "dim", "depth", "ordering", "norm")
WITH_OPTIONS: dict[str, Any] = {"dyt": DyT} | {name: type(design) for name, design in DESIGNS.items()}


Keys = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
"""One key or name, or a list of them."""


class Choice(Section):
    """One of ours by name with its options, or a user's object with `_target_` and its arguments."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def arguments(self) -> dict[str, Any]:
        return {} if self.model_extra is None else self.model_extra

    @property
    def is_ours(self) -> bool:
        return "_target_" not in self.arguments

    def as_ours(self) -> Any:
        """What `blocks` takes for it: the name alone, unless an option differs from its default."""
        kind = WITH_OPTIONS.get(self.name)
        return self.name if kind is None or kind(**self.arguments) == kind() else kind(**self.arguments)


class Report(Section):
    baseline: Keys | None
    margin: PositiveFloat | None
    across: Keys | None
    runs: str | None
    columns: dict[Literal["variant", "seed", "val_loss", "lr"], str] | None
    encoding: str | None


class Compare(Section):
    seeds: Annotated[int, Field(ge=2, le=10_000)]
    pilot_seeds: Annotated[int, Field(ge=1, le=100)]
    equal: Literal["steps", "time"] = "steps"
    tune: Keys | None = None
    variants: Keys | None = None


class Toy(Section):
    eps: PositiveFloat


class Papers(Section):
    seeds: PositiveInt
    depths: Annotated[list[Annotated[Depth, Field(ge=2)]], Field(min_length=2)]


class Benchmark(Section):
    tables: Annotated[
        list[Literal["norms", "compiling", "first_call", "designs", "converting", "rewiring"]],
        Field(min_length=1),
    ]
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]
    shapes: Annotated[list[tuple[PositiveInt, PositiveInt]], Field(min_length=1)]
    dtypes: Annotated[list[Literal["float32", "float64", "bfloat16", "float16"]], Field(min_length=1)]
    operations: Annotated[
        list[Literal["post_norm_residual", "layer_norm", "add_rms_norm", "rms_norm"]], Field(min_length=1)
    ]
    allocators: Annotated[list[Literal["default", "kept"]], Field(min_length=1)]
    compile: bool
    compiled_block: bool
    rounds: PositiveInt
    processes: PositiveInt


class Settings(Section):
    task: str
    ordering: Choice
    norm: Choice
    architecture: Choice | None = None
    logger: dict[str, Any] | None = None
    compare: Compare | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    out: Annotated[str, Field(min_length=1)]

    @property
    def has_other_code(self) -> bool:
        """Whether the model holds any code but ours."""
        return self.architecture is not None or not (self.ordering.is_ours and self.norm.is_ours)


class ToySettings(Settings):
    toy: Toy


class ReportSettings(Settings):
    report: Report


class BenchmarkSettings(Settings):
    benchmark: Benchmark


class TrainSettings(ReportSettings):
    data: Data
    model: Model
    optim: Optim
    trainer: Trainer


class PapersSettings(TrainSettings):
    papers: Papers


TASK_MODULES = {
    "toy": ".toy",
    "train": ".command.job",
    "papers": ".papers",
    "report": ".command.reporting",
    "benchmark": ".benchmark.summary",
}
"""They are imported on demand, since Lightning alone takes seconds."""
TASKS: dict[str, type[Settings]] = {
    "toy": ToySettings,
    "train": TrainSettings,
    "papers": PapersSettings,
    "report": ReportSettings,
    "benchmark": BenchmarkSettings,
}

"""`blocks.parallelize` on CPU processes, beside the same model in one process."""

import copy
import functools

import pytest
import torch
from helpers import DESIGNS, ORDERINGS, ROOT, disturb, on_ranks, sampled, seeded
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.testing import assert_close

import blocks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_sinkhorn", "programs")]
IDS = torch.randint(16, (4, 6), generator=torch.Generator().manual_seed(0))
STREAMS = "whole", "local", "DTensor"
EVERY_TERM = blocks.Ordering(norm_in=True, norm_branch=True, norm_out=True, gate=0.5, layer_scale=0.5, input_scale=2)
GROUPS = blocks.AttentionResiduals(group=3)
STEP = r"call blocks.parallelize\(model, mesh, Shard\(1\)\)"


@pytest.fixture
def programs(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/programs")


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(model, alone, x=IDS, given=None, run=None):
    """The outputs and every gradient, each to 1e-4 of the largest gradient's size."""
    found, expected = (run or model)(x if given is None else given), alone(x)
    assert_close(whole(found), expected, rtol=1e-4, atol=1e-4)
    for own in found, expected:
        whole(own).sin().mean().backward()
    pairs = zip(model.named_parameters(), alone.parameters(), strict=True)
    for (name, own), twin in pairs:
        assert (own.grad is None) == (twin.grad is None), name
        if own.grad is not None:
            assert (whole(own.grad) - twin.grad).norm() <= 1e-4 * twin.grad.norm() + 1e-7, name


def block_of(style):
    import titan

    class Branch(titan.Block):
        def forward(self, x):
            x = x + self.attention_norm(self.attention(x))
            return x + self.ffn_norm(self.feed_forward(x))

    class Post(titan.Block):
        def forward(self, x):
            x = self.attention_norm(x + self.attention(x))
            return self.ffn_norm(x + self.feed_forward(x))

    class Functions(titan.Block):
        def forward(self, x):
            x = 0.9 * x
            x = x + self.attention(F.rms_norm(x, x.shape[-1:]))
            return x + self.feed_forward(F.rms_norm(x, x.shape[-1:]))

    return {"pre": titan.Block, "branch": Branch, "post": Post, "functions": Functions}[style]


def plan_for(stream, style="pre"):
    import titan

    plan = titan.plan(use_local_output=stream == "local")
    if stream == "whole":
        columns = {key: own for key, own in plan.items() if "[" in key}
        return columns | {"layers.*.*.w[o2]": RowwiseParallel()}
    if style != "pre":  # These norms return to the stream.
        plan["layers.*.*_norm"] = SequenceParallel(use_local_output=stream == "local")
    return plan


def pair(mesh, stream, ordering, style="pre", plan=None, is_told=True, **options):
    import titan

    model = seeded(titan.Llama, block_of(style), depth=3)
    model = seeded(disturb, blocks.rewire(model, ordering, example=(IDS,), scaled_weights=[], **options), 0.1)
    alone = copy.deepcopy(model)
    parallelize_module(model, mesh, plan or plan_for(stream, style))
    if is_told:
        blocks.parallelize(model, mesh, Replicate() if stream == "whole" else Shard(1))
    return model, alone


def on_a_mesh(folder, check, *shape):
    def run(rank):
        assert torch.distributed.get_rank() == rank
        check(init_device_mesh("cpu", shape or (2,), mesh_dim_names=("dp", "tp")[-len(shape or (2,)) :]))

    on_ranks(4 if shape else 2, folder, run)


@pytest.mark.parametrize("stream", sampled(STREAMS, "DTensor"))
def test_a_rewired_model_under_every_ordering(stream, tmp_path):
    def check(mesh):
        for ordering in *ORDERINGS, *DESIGNS, GROUPS, EVERY_TERM:
            assert_same(*pair(mesh, stream, ordering))
        for ordering in "pre", "post", "hc":
            assert_same(*pair(mesh, stream, ordering, norm="dyt"))
        model, alone = pair(mesh, stream, "sandwich", norm="layer")
        assert_same(blocks.revert(model), alone)

    on_a_mesh(tmp_path, check)


@pytest.mark.parametrize("stream", sampled(STREAMS[1:], "local"))
def test_models_that_have_their_norms_elsewhere(stream, tmp_path):
    def check(mesh):
        for style in "branch", "post", "functions":
            for ordering in "pre", "post", "sandwich", "rezero", "ihc":
                assert_same(*pair(mesh, stream, ordering, style))

    on_a_mesh(tmp_path, check)


def test_other_plans_and_a_length_that_the_ranks_do_not_divide(tmp_path):
    def check(mesh):
        ungathered = {key: own for key, own in plan_for("local").items() if not isinstance(own, PrepareModuleInput)}
        summed_last = plan_for("local") | {"layers.*.feed_forward.w2": RowwiseParallel(output_layouts=Partial())}
        for ordering in "post", "sandwich":
            assert_same(*pair(mesh, "local", ordering, plan=ungathered))
            model, alone = pair(mesh, "local", ordering, plan=summed_last, is_told=False)
            summing = PrepareModuleOutput(output_layouts=Partial(), desired_output_layouts=Shard(1))
            parallelize_module(model, mesh, {"layers.*.feed_forward": summing})
            assert_same(blocks.parallelize(model, mesh, Shard(1)), alone)
        for ordering in "sandwich", "mhc", GROUPS:
            assert_same(*pair(mesh, "DTensor", ordering), IDS[:, :5])

    on_a_mesh(tmp_path, check)


class InFront(blocks.Design):
    carries, adds_axes_in_front = "the stream and the input", True

    def __init__(self, at):
        super().__init__(at)
        self.is_first, self.mix = at.index == 0, nn.Linear(at.dim, at.dim)

    def read(self, state):
        x, x0 = (state, state) if self.is_first else state
        return x + F.linear(x0, self.mix.weight, self.mix.bias), (x, x0)

    def write(self, kept, branch):
        return torch.stack([kept[0] + branch, kept[1]])

    def end(self, at):
        return First()


class First(nn.Module):
    def forward(self, state):
        return state[0]


def own_stack(mesh, stream, ordering, is_told=True, **options):
    def layers():
        return [{name: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)) for name in "ab"} for _ in range(2)]

    scaled = {"a": [], "b": []}
    model = seeded(lambda: disturb(blocks.Stack(8, layers(), ordering, scaled_weights=scaled, **options), 0.1))
    alone, place = copy.deepcopy(model), Replicate() if stream == "whole" else Shard(1)
    rows = RowwiseParallel(output_layouts=place, use_local_output=stream != "DTensor")
    parallelize_module(model, mesh, {"blocks.*.[ab].0": ColwiseParallel(input_layouts=place), "blocks.*.[ab].2": rows})
    x = seeded(torch.randn, 4, 6, 8)
    given = distribute_tensor(x, mesh, [place])

    def run(given):
        return model(given) if stream == "DTensor" else DTensor.from_local(model(given.to_local()), mesh, [place])

    return (blocks.parallelize(model, mesh, place) if is_told else model), alone, x, given, run


@pytest.mark.parametrize("stream", STREAMS)
def test_a_stack_of_our_wrappers(stream, tmp_path):
    def check(mesh):
        for ordering in *ORDERINGS, "parallel", *DESIGNS, EVERY_TERM, InFront:
            assert_same(*own_stack(mesh, stream, ordering))
        _model, alone, x, given, run = own_stack(mesh, stream, "sandwich", drop_path=0.5)
        assert_close(whole(seeded(run, given)), seeded(alone, x))

    on_a_mesh(tmp_path, check)


def test_ranks_with_different_seeds_share_their_initial_values_and_drop_the_same_samples(tmp_path):
    def assert_agreed(tensor):
        torch.distributed.broadcast(first := tensor.clone(), 0)
        assert torch.equal(tensor, first)

    def check(mesh):
        torch.manual_seed(mesh.get_rank())
        for ordering in "gated", InFront:
            stack = blocks.Stack(8, [{"a": nn.Tanh()}], ordering, device="meta")
            for parameter in blocks.parallelize(stack, mesh, Shard(1)).to_empty(device="cpu").parameters():
                assert_agreed(parameter.to_local().detach())
        wrapper = blocks.parallelize(blocks.SublayerWrapper(8, blocks.Ordering(), drop_path=0.5), mesh, Shard(1))
        for run in wrapper, torch.compile(wrapper, backend="aot_eager"):
            assert_agreed(run(torch.ones(64, 1, 8), nn.Identity()))

    on_a_mesh(tmp_path, check)


def test_a_step_keeps_its_kernels_and_needs_no_communication(tmp_path):
    def operators(stack, x):
        with torch.profiler.profile() as profile:
            stack(x)
        return [event.name for event in profile.events() if event.name.startswith(("addnorm", "c10d", "_c10d"))]

    def check(mesh):
        x = distribute_tensor(seeded(torch.randn, 4, 6, 8), mesh, [Shard(1)])
        assert operators(DTensor.full_tensor, x)
        for ordering in "post", "sandwich", *DESIGNS:
            stack = blocks.Stack(8, [{"a": nn.Tanh(), "b": nn.Tanh()}], ordering)
            stack(x.to_local())  # The first call compiles the kernels.
            expected = operators(stack, x.to_local())
            assert operators(blocks.parallelize(stack, mesh, Shard(1)), x) == expected != []

    on_a_mesh(tmp_path, check)


def test_without_the_call_or_with_a_wrong_one_an_error_says_what_to_do(tmp_path):
    class Unsaid(InFront):
        adds_axes_in_front = False

    def check(mesh):
        for stream in STREAMS:
            for ordering in "post", "rezero", "ihc":
                model, alone = pair(mesh, stream, ordering, is_told=False)
                *_, given, run = own_stack(mesh, stream, ordering, is_told=False)
                for call in functools.partial(model, IDS), functools.partial(run, given):
                    with pytest.raises(RuntimeError, match=STEP):
                        call()
                with torch.no_grad():
                    if stream == "whole":
                        assert_close(model(IDS), alone(IDS), rtol=1e-4, atol=1e-4)
                    else:
                        with pytest.raises(RuntimeError, match=STEP):
                            model(IDS)
        with pytest.raises(ValueError, match="adds_axes_in_front"):
            assert_same(*own_stack(mesh, "DTensor", Unsaid))
        stack = functools.partial(blocks.TransformerStack, 8, 2, 1)
        for arguments, message in [
            ((nn.Linear(2, 2), mesh, Shard(1)), "no wrapper of ours"),
            ((stack(), init_device_mesh("cpu", (1, 2)), Shard(1)), "one dimension"),
            ((stack(), mesh, Shard(-1)), "a Shard of the tokens"),
            ((stack(), mesh, 1), "a Shard of the tokens"),
            ((fully_shard(stack(), mesh=mesh), mesh, Shard(1)), "before fully_shard"),
            ((blocks.parallelize(stack(), mesh, Shard(1)), mesh, Shard(1)), "already"),
        ]:
            with pytest.raises(ValueError, match=message):
                blocks.parallelize(*arguments)

    on_a_mesh(tmp_path, check)


@pytest.mark.parametrize("stream", sampled(STREAMS, "local"))
def test_with_fsdp2_on_a_mesh_of_two_by_two(stream, tmp_path):
    def check(mesh):
        for ordering in *ORDERINGS, *DESIGNS:
            model, alone = pair(mesh["tp"], stream, ordering)
            for module in *model.layers, model:
                fully_shard(module, mesh=mesh["dp"])
            assert_same(model, alone)
        model, _, _, given, run = own_stack(mesh["tp"], stream, "pre", is_told=False)
        for block in model.blocks:
            fully_shard(block.a, mesh=mesh["dp"])
            fully_shard(block.b, mesh=mesh["dp"])
        with pytest.raises(RuntimeError, match=STEP):
            run(given)

    on_a_mesh(tmp_path, check, 2, 2)


@pytest.mark.parametrize("ordering", sampled(["sandwich", "rezero", "post", "hc", "gated", GROUPS]), ids=str)
@pytest.mark.parametrize("compiled", [(0, 1, 2), (1,)], ids=str)
def test_with_compiled_blocks(ordering, compiled, tmp_path):
    def check(mesh):
        model, alone = pair(mesh, "DTensor", ordering)
        for number in compiled:
            model.layers[number].compile(backend="aot_eager", fullgraph=True)
        assert_same(model, alone)

    on_a_mesh(tmp_path, check)

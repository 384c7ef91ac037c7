"""The designs in tensor operations: their forms agree, and they move little memory."""

import pytest
import torch
from helpers import disturb, tf32, with_gradients
from surveys.counting import in_tensor_operations
from torch.testing import assert_close

import blocks

ORDERINGS = ["hc", "mhc", "ihc", "attnres", blocks.AttentionResiduals(group=3)]


def build(ordering, dtype=torch.float64):
    """Five steps around a sine, as a function of the input and all the parameters."""
    place = {"norm": torch.nn.Identity, "sublayers": [5], "backend": "reference", "dtype": dtype}
    wrappers = torch.nn.ModuleList(blocks.SublayerWrapper(4, ordering, layer=0, sublayer=k, **place) for k in range(5))

    def run(state):
        for wrapper in wrappers:
            state = wrapper(state, torch.sin)
        return state

    return run, torch.randn(2, 4, dtype=dtype, requires_grad=True), list(disturb(wrappers).parameters())


@pytest.mark.parametrize("ordering", ORDERINGS, ids=str)
def test_the_eager_form_has_the_derivatives_of_the_form_that_is_traced(ordering):
    """torch.func gets broadcasts, and none of our own backward passes."""
    run, x, _ = build(ordering)

    def loss(x):
        return run(x).sin().sum()

    assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), torch.func.jacrev(run)(x))
    assert_close(torch.autograd.functional.hessian(loss, x), torch.func.jacrev(torch.func.grad(loss))(x))


@pytest.mark.parametrize("ordering", ORDERINGS, ids=str)
def test_tf32_never_gets_to_round_the_streams(ordering):
    run, x, parameters = build(ordering, torch.float32)

    def profiled():
        with torch.profiler.profile() as profile:
            found = with_gradients(run(x), [x, *parameters])
        return found, {event.name for event in profile.events()} & {"aten::bmm", "aten::baddbmm"}

    expected, products = profiled()
    with tf32():
        found, rounding_products = profiled()
    assert products
    assert not rounding_products
    assert_close(found, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("ordering, most", [("hc", 140), ("mhc", 160), ("ihc", 110)])
def test_a_step_builds_nothing_much_larger_than_its_streams(ordering, most):
    counted = in_tensor_operations(ordering)
    assert 8 < counted["traffic"] <= most
    assert counted["largest"] <= 5


@pytest.mark.parametrize("step", range(13, 19))
def test_attnres_computes_only_on_its_sources(step):
    assert step < in_tensor_operations(blocks.AttentionResiduals(group=6), step)["traffic"] <= 140


def test_the_table_of_launches_and_traffic():
    orderings = ["pre", "hc", "mhc", "ihc", "attnres", blocks.AttentionResiduals(group=6), "gated"]
    counts = {str(ordering): in_tensor_operations(ordering) for ordering in orderings}
    for name, own in counts.items():
        print(f"{name}: {own['launches']} launches, traffic {own['traffic']:.0f}, largest result {own['largest']:.0f}")
    assert counts["pre"]["launches"] == 2

"""The designs in tensor operations: their eager and traced forms agree, and neither rounds the streams."""

import pytest
import torch
from helpers import disturb, tf32, with_gradients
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

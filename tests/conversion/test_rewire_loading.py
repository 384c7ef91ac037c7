"""Loading weights never changes how a model is wired."""

import copy

import pytest
import torch
from conversion.own_models import GPT
from conversion.test_rewire import IDS, rewired
from helpers import disturb
from torch.testing import assert_close

WIRING = [f"transformer.h.{number}.rewiring.wiring" for number in range(4)]


@pytest.mark.parametrize("ordering", ["hc", "attnres", "post"])
def test_weights_without_a_wiring_load_as_any_with_a_missing_key(ordering):
    plain = GPT()
    plain.transformer.ln_f = torch.nn.Identity()
    model = disturb(rewired(plain, ordering), 0.1)
    expected, checkpoint = model(IDS), copy.deepcopy(model.state_dict())
    parameters = {name: value.clone() for name, value in model.named_parameters(remove_duplicate=False)}
    missing = model.load_state_dict(parameters, strict=False).missing_keys
    assert [key for key in missing if "rewiring" in key] == WIRING
    assert torch.equal(model(IDS), expected)
    with pytest.raises(RuntimeError, match="Missing key.*rewiring.wiring.*blocks.legacy.load_rewired"):
        model.load_state_dict(parameters)
    model.load_state_dict(checkpoint)
    assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize(
    "ordering, options, message",
    [("pre", {}, "saved from pre.*but is post"), ("post", {"final_norm": []}, "with 0 of its final norms bypassed")],
)
@pytest.mark.parametrize("strict", [True, False])
def test_another_wiring_is_refused_until_its_keys_are_dropped(ordering, options, message, strict):
    state, model = disturb(rewired(GPT(), ordering, **options)).state_dict(), rewired(GPT(), "post")
    with pytest.raises(RuntimeError, match=f"{message}.* drop the keys that end in 'rewiring.wiring'"):
        model.load_state_dict(state, strict=strict)
    model.load_state_dict({key: value for key, value in state.items() if key not in WIRING}, strict=False)
    assert torch.equal(model.lm_head.weight, state["lm_head.weight"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_average_of_state_dicts_still_has_its_wiring(dtype):
    model = rewired(GPT(), "post").to(dtype)
    average = {key: value.to(dtype, copy=True) for key, value in model.state_dict().items()}
    for mean, value in zip(average.values(), model.state_dict().values(), strict=True):
        mean.mul_(0.9).add_(value, alpha=0.1)
    expected = model(IDS)
    model.load_state_dict(average)
    assert_close(model(IDS), expected, rtol=0.1, atol=0.1)
    with pytest.raises(RuntimeError, match="was saved from post"):
        rewired(GPT(), "pre").load_state_dict(average, strict=False)

"""Counts the launches and the memory traffic of the designs in tensor operations."""

import pytest
from surveys.counting import in_tensor_operations

import blocks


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

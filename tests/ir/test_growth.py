"""Loading must not grow faster than the graph. bench/growth.py measures it up to 30,000 nodes."""

import pytest

from bench import growth


@pytest.mark.parametrize("family", growth.FAMILIES)
def test_ten_times_the_nodes_take_about_ten_times_as_long(family):
    small, large = growth.make_model(family, 500), growth.make_model(family, 5000)
    seconds = min(growth.measure(small, "cpu")[0] for _ in range(2))
    # Quadratic growth would give a hundred times.
    assert any(growth.measure(large, "cpu")[0] < 30 * seconds for _ in range(3))


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
@pytest.mark.parametrize("family", growth.PILES)
def test_extents_and_buffers_do_not_pile_up(family, target):
    size = growth.PILES[family][1]
    small, large = growth.make_pile(family, size), growth.make_pile(family, 4 * size)
    # A neighbour's load slows either run by half, so both are repeated.
    tries = []
    for _ in range(8):
        (seconds, memory), (longer, more) = (growth.measure_afresh(model, target) for model in (small, large))
        if seconds < 2 and longer < 6 * seconds and more < 6 * max(memory, 10):
            return
        tries.append(f"{seconds:.3f} to {longer:.3f} s, {memory:.0f} to {more:.0f} MiB")
    pytest.fail(f"at four times the size: {'; '.join(tries)}")

"""Independent kernels as branches of a CUDA graph."""

import numpy as np

from operator_cases import noise
from support import assert_close, check, model_from_text, wait_for_graphs


def test_branches_give_the_bits_of_a_chain(gpu, monkeypatch):
    """Six kernels side by side, twice over, are more than one fork takes."""
    monkeypatch.setenv("STEPPE_FORK_GRAPHS", "1")
    monkeypatch.setenv("STEPPE_POISON", "1")
    branches = "\n".join(
        f"a{i} = Add(stem, c{i})  b{i} = Softmax(a{i})  y{i} = Softmax<axis=0>(b{i})" for i in range(6)
    )
    model = model_from_text(
        f"g (float[9,40] x) => (y0, y1, y2, y3, y4, y5) {{ stem = Softmax<axis=0>(x)  {branches} }}",
        initializers={f"c{i}": noise(40, seed=i) for i in range(6)},
    )
    feed = {"x": noise(9, 40)}
    session = check(model, feed, gpu)
    direct = [np.copy(y) for y in session.run(None, feed)]
    wait_for_graphs(gpu)
    assert_close(session.run(None, feed), direct, 0, 0)
    assert session.stats()["graph_runs"] == 1

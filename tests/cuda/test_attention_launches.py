"""When an attention transposes its values or splits its keys. test_attention.py checks the answers."""

import csv
import time

import numpy as np
import pytest

import steppe
from support import model_from_text, open_session, random_array


def attention(size):
    return model_from_text(f"""g (float[H,Q,{size}] q, float[H,K,{size}] k) => (float[H,Q,{size}] y) {{
        keys = Transpose<perm=[0,2,1]>(k)  scores = MatMul(q, keys)  weights = Softmax(scores)  y = MatMul(weights, k)
    }}""")


def feed_of(heads, queries, keys, size):
    return {"q": random_array((heads, queries, size)) / 8, "k": random_array((heads, keys, size), seed=1)}


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "is_split"), [(2, 9, 1500, True), (2, 70, 1000, False), (100, 1, 1024, False)]
)
@pytest.mark.parametrize("precision", ["tf32", "fp32"])
def test_only_few_blocks_with_many_keys_are_split(
    heads, queries, keys, is_split, precision, gpu, tmp_path, monkeypatch
):
    monkeypatch.setenv("STEPPE_TRACE", str(tmp_path / "trace.tsv"))
    open_session(attention(32), gpu, precision).run(None, feed_of(heads, queries, keys, 32))
    launches = csv.DictReader((tmp_path / "trace.tsv").read_text().splitlines()[1:], delimiter="\t")
    assert [launch["kind"] for launch in launches] == ["attention"] * (2 if is_split else 1)


@pytest.mark.parametrize(("size", "detail"), [(128, "tf32 mma.sync"), (136, "tf32 wgmma"), (512, "tf32 wgmma")])
def test_large_tf32_heads_use_wgmma(size, detail):
    (kernel,) = steppe.explain(attention(size).SerializeToString(), target="sm_90")["kernels"]
    assert kernel["detail"] == detail


def test_a_replay_of_every_launch_gives_the_same_bits(gpu):
    session, feed = open_session(attention(136), gpu, "tf32"), feed_of(1, 20, 1030, 136)
    (first,) = session.run(None, feed)
    for _ in range(5):
        time.sleep(0.02)  # The CUDA graph is built in the background.
        np.testing.assert_array_equal(session.run(None, feed)[0], first)

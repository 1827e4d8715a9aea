"""A slice of a GPU, as MPS lends one, and a driver that takes only small kernel parameters."""

import csv
import json

import numpy as np
import onnx
import pytest

import steppe
from conftest import EMULATED_CHIPS
from operator_cases import model_of, op
from support import (
    assert_close,
    check,
    model_from_text,
    onnxruntime_outputs,
    outputs_of_the_program,
    random_array,
    run_program,
)

emulated = pytest.mark.skipif(not EMULATED_CHIPS, reason="only the emulator can pose as other cards and drivers")


def whole_numbers(shape, seed=0):
    """Their sums and products are exact in tf32."""
    return random_array(shape, np.int32, seed).astype(np.float32) - 4


# The first product's extents are constants and the second's are not. On a whole GPU each is split among a cluster.
CLUSTERED = model_from_text(
    """g (float[4,2048] a, float[N,2048] b, float[2,1,8] x) => (float[4,8] c, float[N,8] d, float[2,1,1,192] y) {
        c = MatMul(a, v)
        d = MatMul(b, v)
        y = LSTM<hidden_size=192>(x, w, r)
    }""",
    initializers={
        "v": whole_numbers((2048, 8)),
        "w": whole_numbers((1, 768, 8)) / 16,
        "r": whole_numbers((1, 768, 192)) / 64,
    },
)
CLUSTERED_FEED = {"a": whole_numbers((4, 2048), 1), "b": whole_numbers((3, 2048), 2), "x": whole_numbers((2, 1, 8))}


# Each of its two kernels writes so many outputs that their addresses alone pass 4,096 bytes.
COPIES = [(f"{source}{i}", source) for source in "tu" for i in range(520)]
WIDE = model_from_text(
    f"""g (float[8,32] x) => ({", ".join(f"float[8,32] {name}" for name, _ in COPIES)}) {{
        t = Neg(x)
        u = MatMul(t, w)
        {" ".join(f"{name} = Identity({source})" for name, source in COPIES)}
    }}""",
    initializers={"w": whole_numbers((32, 32))},
)


@emulated
@pytest.mark.parametrize(("multiprocessors", "cluster"), [(1, 1), (2, 2), (4, 4), (6, 4), (8, 8)])
def test_few_multiprocessors_get_clusters_that_fit(multiprocessors, cluster, tmp_path):
    machine = {"STEPPE_HOST_GPU": f"sm_90:{multiprocessors}", "STEPPE_TRACE": "trace.tsv"}
    outputs = outputs_of_the_program(CLUSTERED, CLUSTERED_FEED, tmp_path, machine)
    assert_close(outputs, onnxruntime_outputs(CLUSTERED, CLUSTERED_FEED))
    launches = csv.DictReader((tmp_path / "trace.tsv").read_text().splitlines()[1:], delimiter="\t")
    assert max(int(launch["cluster"]) for launch in launches) == cluster


@emulated
def test_a_kernel_with_large_arguments_runs_under_a_driver_for_cuda_12_0(tmp_path):
    feed = {"x": whole_numbers((8, 32))}
    outputs = outputs_of_the_program(WIDE, feed, tmp_path, {"STEPPE_HOST_DRIVER": "12000"})
    assert_close(outputs, onnxruntime_outputs(WIDE, feed))


@emulated
@pytest.mark.parametrize("driver", ["12000", "13000"])
def test_a_large_window_runs_whether_or_not_the_driver_can_give_it_more_l1(driver, tmp_path):
    model, _ = model_of([op("MaxPool", "x", kernel_shape=[2, 1])], {"x": (np.float32, [1, 4, "H", "W"])}, 20)
    feed = {"x": whole_numbers((1, 4, 131, 128))}
    machine = {"STEPPE_HOST_GPU": "sm_90:1", "STEPPE_HOST_DRIVER": driver}
    assert_close(outputs_of_the_program(model, feed, tmp_path, machine), onnxruntime_outputs(model, feed))


@pytest.mark.parametrize("device", ["cuda"])
def test_arguments_in_gpu_memory_serve_run_after_run(device, monkeypatch):
    assert steppe.explain(WIDE.SerializeToString(), target="sm_90")["one_graph"]
    monkeypatch.setenv("STEPPE_SMALL_PARAMETERS", "1")
    assert not steppe.explain(WIDE.SerializeToString(), target="sm_90")["one_graph"]
    session = check(WIDE, [{"x": whole_numbers((8, 32), seed)} for seed in range(3)], device, "tf32")
    assert session.stats()["graphs_held"] == 0


@emulated
def test_a_cache_serves_drivers_with_either_limit(tmp_path):
    onnx.save(WIDE, tmp_path / "model.onnx")
    assert run_program("compile", "model.onnx", "--cache", "cache", cwd=tmp_path).returncode == 0
    for is_small in "01":
        arguments = ["--cache", "cache", "--device", "cuda", "--seconds=0", "--json"]
        result = run_program("bench", "model.onnx", *arguments, env={"STEPPE_SMALL_PARAMETERS": is_small}, cwd=tmp_path)
        assert json.loads(result.stdout)["kernels_compiled"] == 0

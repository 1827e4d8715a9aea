"""The precision "auto": fp16, but for the nodes that overflow."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import steppe
from operator_cases import is_emulated
from support import model_from_text, open_session, raises, random_array, run_program

EYE = np.eye(32, dtype=np.float32)
# In fp16, the first product's result is stored as halves.
CHAIN = "g (float[N,32] x) => (y) { [first] a = MatMul(x, w)  b = Relu(a)  [second] y = MatMul(b, v) }"


def chain(w=1024, v=1 / 1024):
    return model_from_text(CHAIN, initializers={"w": EYE * w, "v": EYE * v})


def filled(value):
    return {"x": np.full((3, 32), value, np.float32)}


def test_it_runs_as_fp16_until_a_node_overflows_and_then_says_so_once(capfd):
    session, halves = open_session(chain(), "cuda", "auto"), open_session(chain(), "cuda", "fp16")
    feed = {"x": random_array((3, 32))}
    assert np.array_equal(session.run(None, feed)[0], halves.run(None, feed)[0])
    assert (session.stats()["plans"], capfd.readouterr().err) == (1, "")
    weight_bytes = session.stats()["weight_bytes"]

    with raises(steppe.errors.RuntimeException, "precision auto"):
        halves.run(None, filled(512))
    for value in 512, 1, 2**20:
        assert np.array_equal(session.run(None, filled(value))[0], filled(value)["x"])
    (line,) = capfd.readouterr().err.splitlines()
    assert 'overflowed float16 at MatMul "first"' in line
    assert session.stats()["plans"] == 2
    assert session.stats()["weight_bytes"] <= 2 * weight_bytes, "the plan that overflowed is gone"


@pytest.mark.parametrize(("w", "v", "x"), [(2**17, 2**-10, 1), (1, 2**17, 1), (2**-10, 1, 2**20)])
def test_weights_and_inputs_may_overflow_too(w, v, x, capfd):
    assert np.array_equal(open_session(chain(w, v), "cuda", "auto").run(None, filled(x))[0], filled(w * v * x)["x"])
    assert capfd.readouterr().err.count("overflowed float16") == 1


def test_a_model_that_overflows_everywhere_runs_as_in_tf32(capfd):
    layers = " ".join(f"p{i} = MatMul(x{i}, w)  x{i + 1} = Relu(p{i})" for i in range(24))
    model = model_from_text(f"g (float[N,32] x0) => (x24) {{ {layers} }}", initializers={"w": EYE})
    x = filled(2**20)["x"]
    assert np.array_equal(open_session(model, "cuda", "auto").run(None, {"x0": x})[0], x)
    assert "the whole model as in tf32" in capfd.readouterr().err


def test_threads_that_overflow_together_widen_once(capfd):
    session = open_session(chain(), "cuda", "auto")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: session.run(None, filled(512))[0], range(8)))
    assert all(np.array_equal(y, filled(512)["x"]) for y in results)
    assert capfd.readouterr().err.count('at MatMul "first". ') == 1


def test_the_cpu_takes_it_as_float32():
    assert np.array_equal(open_session(chain(), "cpu", "auto").run(None, filled(512))[0], filled(512)["x"])


def test_the_command_line_points_to_it_only_on_turing(tmp_path):
    if not is_emulated("cuda"):
        pytest.skip("it needs chips of two kinds")
    chips = {"STEPPE_HOST_GPU": "sm_90,sm_75"}
    model = tmp_path / "model.onnx"
    onnx.save(chain(), model)
    assert run_program("info", env=chips).stdout.count("--precision auto") == 1

    def printed(command, *options):
        result = run_program(command, model, "--shape", "x=2000x32", "--runs", 1, *options, env=chips)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "--precision auto" in printed("bench", "--device", "cuda:1")
    assert "idle_tensor_cores" in printed("profile", "--device", "cuda:1", "--json")
    assert "--precision auto" not in printed("bench", "--device", "cuda:0")
    assert json.loads(printed("bench", "--precision", "auto", "--json"))["precision"] == "auto"

"""The suite that times compilation counts what the cache holds."""

import onnx

from bench import zoo
from bench.__main__ import main
from bench.record import Results
from support import model_from_text, random_array


def test_a_model_and_its_quantised_form_are_recorded(tmp_path):
    text = "g (float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }"
    (tmp_path / "layer/case").mkdir(parents=True)
    onnx.save(model_from_text(text, initializers={"w": random_array((32, 32))}), tmp_path / "layer/model.onnx")
    zoo.write_tensors(tmp_path / "layer/case", "input", {"x": random_array((4, 32))})
    assert main(["compile", "layer", "layer_qdq", "--models", str(tmp_path), "--out", str(tmp_path)]) == 0
    rows = Results.read(tmp_path / "compile.json").rows
    plain, quantised = (rows[f"{name} tf32 sm_90"]["steppe"] for name in ("layer", "layer_qdq"))
    assert 0 < plain["Compilations"] <= plain["Kernels"] < quantised["Kernels"]
    assert plain["Slowest compilation, s"] <= plain["Empty cache, core-s"]

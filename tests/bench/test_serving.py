"""The serving suite runs, on a toy that stands for its model. Its pipeline needs PyTorch and a real GPU."""

import contextlib
import importlib.util

import onnx
import pytest

from bench import zoo
from bench.measures import serving
from conftest import BUILD, EMULATED_CHIPS
from steppe import errors, ort_plugin
from support import model_from_text, random_array


@pytest.mark.posix("the program that times an enqueue")
@pytest.mark.parametrize("device", ["cuda"])
def test_each_part_gives_its_figures(device, tmp_path, capsys):
    folder = tmp_path / "resnet50"
    zoo.write_tensors(folder / "b1", "input", {"x": random_array((3, 4))})
    onnx.save(model_from_text("g (float[N,4] x) => (float[N,4] y) { y = Neg(x) }"), folder / "model.onnx")
    parts = {"enqueue": "Enqueue, µs", "streams": "Wrong answers: 0"}
    if not EMULATED_CHIPS and importlib.util.find_spec("torch"):
        parts["pipeline"] = "captured graph:  Runs: 40;  Wrong answers: 0"
    with contextlib.suppress(errors.NoSuchFile):
        ort_plugin.library_path()
        parts["plugin"] = "Added, µs"
    options = ["--models", tmp_path, "--program", BUILD / "tests/enqueue_cost", "--runs", 40, "--out", tmp_path]
    serving.main("serving", [*map(str, options), "--workloads", "resnet50", "--parts", *parts])
    printed = capsys.readouterr().out
    assert all(figure in printed for figure in parts.values()), printed

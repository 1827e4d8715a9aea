"""steppe calibrate, and the sessions that find its file."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest

from operator_cases import is_emulated
from support import model_from_text, run_program

# The problems grow with the card.
SMALL_CARD = {"STEPPE_HOST_GPU": "sm_89:4"} if is_emulated("cuda") else {}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A cache after one round, and the report."""
    cache = tmp_path_factory.mktemp("calibrated")
    (cache / "calibration.json").write_text("{ damaged")
    result = run_program("calibrate", "--precision", "bf16", "--seconds", 0, "--cache", cache, env=SMALL_CARD)
    assert result.returncode == 0, result.stderr
    return cache, result.stdout


def run_with(cache, tmp_path, **environment):
    """Returns what a session warns of."""
    weights = {"w": np.ones((512, 64), np.float16)}
    model = model_from_text("g (float16[20,512] x) => (y) { y = MatMul(x, w) }", initializers=weights)
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.ones((20, 512), np.float16))
    options = ["--input", tmp_path / "x.npy", "--cache", cache, "--device", "cuda"]
    result = run_program("run", tmp_path / "model.onnx", *options, env=SMALL_CARD | environment)
    assert result.returncode == 0, result.stderr
    assert "mean 512" in result.stdout
    return "\n".join(line for line in result.stderr.splitlines() if line.startswith("steppe:"))


def test_it_reports_and_leaves_a_file_that_sessions_accept(calibrated, tmp_path):
    cache, report = calibrated
    assert "Every answer equals the CPU's" in report
    assert int(re.search(r"^float16 +1 +(\d+) ", report, re.MULTILINE)[1]) > 3, "some trials split K"
    (weights,) = json.loads((cache / "calibration.json").read_text())["cards"].values()
    assert weights.keys() == {"float16 32x32/4", "float16 64x64/4", "float16 192x64/4"}
    assert run_with(cache, tmp_path) == ""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: text.replace("0.0", "0.5", 1), "is damaged"),
        (lambda text: "[" * 500_000 + "]" * 500_000, "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: text.replace('"version": 2', '"version": 1'), "is for another version of Steppe"),
    ],
)
def test_a_bad_file_is_ignored_with_a_warning(calibrated, change, reason, tmp_path):
    shutil.copytree(calibrated[0], tmp_path / "cache", copy_function=shutil.copyfile)  # Wine 8 lacks CopyFile2.
    file = tmp_path / "cache/calibration.json"
    file.write_text(change(file.read_text()))
    (warning,) = run_with(tmp_path / "cache", tmp_path).splitlines()
    assert f"{reason}, and is ignored" in warning


def test_another_cards_file_is_ignored_with_a_warning(calibrated, tmp_path):
    if not SMALL_CARD:
        pytest.skip("it needs two kinds of card")
    assert "is for another card than cuda:0" in run_with(calibrated[0], tmp_path, STEPPE_HOST_GPU="sm_89:5")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cpu"], "only a GPU can be calibrated"),
        (["--cache", f"{__file__}/in"], "cannot make the folder"),
    ],
)
def test_bad_options_fail_at_once(options, message):
    result = run_program("calibrate", *options)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr

"""Files that other people exported, and the examples that run them. A model that cannot be downloaded is skipped."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

import steppe
import support
from bench import agree, public_models, zoo
from examples import classify, detect, read_text

# What PyTorch 2.13 makes of the example's picture, with timm 1.0.27's model and its own preprocessing.
PYTORCH_TOP_FIVE = {285: 0.961879, 281: 0.018175, 287: 0.00684634, 282: 0.00673647, 769: 0.000421653}
TEXT = [
    "The Eurasian steppe",
    "is a belt of grassland that runs",
    "from Hungary to Manchuria",
    "with few trees",
    "and no cliffs.",
]

pytestmark = pytest.mark.large


def download(name):
    try:
        return public_models.MODELS[name].model()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def run_example(module, *arguments):
    command = [sys.executable, module.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.parametrize("name", public_models.MODELS)
def test_gives_onnxruntimes_answers(name, device):
    model = download(name)
    reference = zoo.reference_session(model)
    feeds = public_models.feeds(name, reference)
    answers = {case: reference.run(None, feed) for case, feed in feeds.items()}
    for precision in agree.precisions(device):
        session = support.open_session(model, device, precision)
        for case, feed in feeds.items():
            off = agree.relative_error(session.run(None, feed), answers[case])
            assert off <= agree.allowed(name, precision), (precision, case)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_no_transpose_of_tf2onnx_becomes_a_kernel(precision):
    plan = steppe.explain(download("keras_mobilenet_v2"), target="sm_90", precision=precision)
    for kernel in plan["kernels"]:
        assert {node["op_type"] for node in kernel["nodes"]} - {"Transpose", "Pad"}, kernel


def test_trained_resnet_gives_pytorchs_top_five(device):
    feed = {"image": classify.prepare(classify.PICTURE)}
    ((probabilities,),) = support.run(download("timm_resnet18"), feed, device, "tf32")
    top = np.argsort(-probabilities)[:5]
    assert top.tolist() == list(PYTORCH_TOP_FIVE)
    np.testing.assert_allclose(probabilities[top], list(PYTORCH_TOP_FIVE.values()), rtol=3e-2)


def test_demo_prints_the_classes_the_device_and_the_time(device, monkeypatch):
    download("timm_resnet18")
    if device == "cpu":
        monkeypatch.setenv("STEPPE_CUDA_DRIVER", "no-such-driver.so")
    result = run_example(classify)
    assert result.returncode == 0, result.stderr
    _, *classes, where, time = result.stdout.splitlines()
    assert [line.split("%  ")[1] for line in classes] == ["Egyptian cat", "tabby", "lynx", "tiger cat", "rule"]
    assert where.startswith(f"Device: {device}")
    assert device == "cuda" or "no-such-driver.so" in where
    assert "ms a call" in time


@pytest.mark.parametrize("inverted", [False, True])
def test_reads_the_text_of_a_picture(inverted, device, tmp_path):
    (tmp_path / "model.onnx").write_bytes(download("ppocr_v4_rec"))
    picture = Image.open(read_text.PICTURE)
    (ImageOps.invert(picture) if inverted else picture).save(tmp_path / "text.png")
    result = run_example(read_text, tmp_path / "text.png", "--model", tmp_path / "model.onnx", "--device", device)
    assert result.returncode == 0, result.stderr
    assert [line.split(maxsplit=2)[2] for line in result.stdout.splitlines()[2:]] == TEXT


@pytest.mark.parametrize(
    ("module", "picture", "message"),
    [(classify, "missing.png", "No such file"), (read_text, "blank.png", "found no lines of text")],
)
def test_examples_explain_a_bad_picture(module, picture, message, tmp_path):
    Image.new("RGB", (64, 64), "white").save(tmp_path / "blank.png")
    result = run_example(module, tmp_path / picture)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_draws_a_box_round_the_cat(device, tmp_path):
    try:
        detect.hf_hub_download(detect.DETR, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the detector cannot be downloaded: {error}")
    result = run_example(detect, "--device", device, "--output", tmp_path / "boxes.png")
    assert "% cat at" in result.stdout, result.stderr
    assert (np.asarray(Image.open(tmp_path / "boxes.png")) == (255, 255, 0)).all(-1).sum() > 300


# 6.2 has 25 nested Ifs, whose branches differ in rank.
@pytest.mark.parametrize("version", ["6.2.0", "6.3"])
def test_silero_follows_a_stream(version, device):
    try:
        model = public_models.from_wheel("silero_vad", version, "data/silero_vad.onnx")
    except OSError as error:
        pytest.skip(str(error))
    engines = [support.open_session(model, device), zoo.reference_session(model)]
    for rate, batch in [(16000, 1), (8000, 3)]:
        length = rate * 576 // 16000
        states = [np.zeros((2, batch, 128), np.float32)] * 2
        for chunk in range(20):
            seconds = (np.arange(length) + chunk * length) / rate
            voice = sum(np.sin(2 * np.pi * 130 * harmonic * seconds) / harmonic for harmonic in range(1, 20))
            sound = voice * np.sin(chunk / 3) / 5 + support.random_array((batch, length), seed=chunk) / 100
            feed = {"input": sound.astype(np.float32), "sr": np.array(rate)}
            got, expected = (
                each.run(None, feed | {"state": state}) for each, state in zip(engines, states, strict=True)
            )
            support.assert_close(got, expected, rtol=1e-3, atol=1e-4)
            states = [got[1], expected[1]]

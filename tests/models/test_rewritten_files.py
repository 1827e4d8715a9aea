"""Trained models as ONNX Runtime's optimiser and quantisers write them.

A model that cannot be downloaded is skipped.
"""

import functools
from collections import Counter

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import ort_tools
import steppe
import support
from bench import agree, public_models, zoo
from bench.optimum import optimised_bert
from bench.quantized.files import to_int8
from examples import classify

pytestmark = pytest.mark.large

# The distance from ONNX Runtime's answers: float32 differs by the order of sums, and float16 by where it rounds.
FLOAT32, FLOAT16 = 1e-4, 1e-2
# Each form of MiniLM, an operator that shows that the rewrite took place, and the distance allowed.
MINILM_FORMS = {
    "O2": (lambda model: optimised_bert(model, 2, 12, 384), "EmbedLayerNormalization", FLOAT32),
    "O3": (lambda model: optimised_bert(model, 3, 12, 384), "FastGelu", FLOAT32),
    "O4": (lambda model: optimised_bert(model, 4, 12, 384), "Attention", FLOAT16),
    "q4": (ort_tools.with_4_bit_weights, "MatMulNBits", FLOAT32),
    "q4f16": (lambda model: ort_tools.in_float16(ort_tools.with_4_bit_weights(model)), "MatMulNBits", FLOAT16),
    "bnb4": (ort_tools.with_bitsandbytes_weights, "MatMulBnb4", FLOAT32),
    "saved": (ort_tools.saved_by_session, "FusedMatMul", FLOAT32),
}


def fetched(fetch, *arguments, **keywords):
    try:
        return fetch(*arguments, **keywords)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


def public_model(name):
    return onnx.load_from_string(fetched(public_models.MODELS[name].model))


def operators_of(model):
    return {node.op_type for node in model.graph.node}


def distance(model, feed, device):
    source = model.SerializeToString()
    return agree.relative_error(support.run(source, feed, device), zoo.reference_session(source).run(None, feed))


def kernel_kinds(model):
    plan = steppe.explain(model.SerializeToString(), target="sm_90", precision="fp16")
    assert not plan["readbacks"]
    return Counter(kernel["kind"] for kernel in plan["kernels"])


@functools.cache
def plain_kernel_kinds():
    return kernel_kinds(public_model("minilm"))


@pytest.mark.parametrize("form", MINILM_FORMS)
def test_minilm_gives_onnxruntimes_answers_from_as_good_a_plan(device, form):
    rewrite, sign, allowed = MINILM_FORMS[form]
    model = rewrite(public_model("minilm"))
    assert sign in operators_of(model)
    feed = dict(zip([value.name for value in model.graph.input], fetched(public_models.sentences, 2, 24), strict=True))
    assert distance(model, feed, device) <= allowed
    # The optimiser turns the mask into lengths, whose sum is one small kernel.
    assert kernel_kinds(model) - plain_kernel_kinds() <= Counter(row=1)


def test_a_resnet_of_fused_convolutions(device):
    model = ort_tools.saved_by_session(public_model("timm_resnet18"))
    assert "FusedConv" in operators_of(model)
    assert distance(model, {"image": classify.prepare(classify.PICTURE)}, device) <= FLOAT32
    assert kernel_kinds(model) == kernel_kinds(public_model("timm_resnet18"))


def test_a_resnet_of_quantised_operators(device):
    feed = {"image": classify.prepare(classify.PICTURE)}
    model = ort_tools.with_quantised_operators(public_model("timm_resnet18"), feed)
    assert {"QLinearAdd", "QLinearGlobalAveragePool", "QGemm"} <= operators_of(model)
    # A rounding that falls the other way moves a probability by a whole step of 1/256.
    assert distance(model, feed, device) <= 1e-2


def quantised(model, form, calibration, folder):
    onnx.save(model, folder / "float.onnx")
    to_int8(folder / "float.onnx", folder / "model.onnx", form, calibration)
    return onnx.load(folder / "model.onnx")


def as_near_as_onnxruntime(model, original, feed, device):
    """Returns both engines' outputs. With no rewrites, ONNX Runtime runs QDQ in floats, which cannot saturate."""
    plan = steppe.explain(model.SerializeToString(), target="sm_90", precision="fp16")
    assert plan["float_layers"] == plan["unfused_attention"] == []
    exact = zoo.reference_session(original.SerializeToString()).run(None, feed)
    got, expected = support.run(model, feed, device, "tf32"), support.onnxruntime_outputs(model, feed)
    assert agree.relative_error(got, exact) <= 1.25 * agree.relative_error(expected, exact)
    return got, expected


@pytest.mark.parametrize("form", ["qdq", "dynamic"])
def test_an_int8_resnet_gives_onnxruntimes_classes(device, form, tmp_path):
    picture = classify.prepare(classify.PICTURE)
    feed = {"image": np.concatenate([picture, picture[..., ::-1], np.roll(picture, 24, 2), picture * 0.7])}
    original = public_model("timm_resnet18")
    got, expected = as_near_as_onnxruntime(quantised(original, form, feed, tmp_path), original, feed, device)
    np.testing.assert_array_equal(got[0].argmax(-1), expected[0].argmax(-1))


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_an_int8_minilm_is_as_near_to_the_float_model_as_in_onnxruntime(device, form, tmp_path):
    original = onnx.version_converter.convert_version(public_model("minilm"), 13)  # For a scale for each channel.
    feed = dict(zip([x.name for x in original.graph.input], fetched(public_models.sentences, 2, 24), strict=True))
    as_near_as_onnxruntime(quantised(original, form, feed, tmp_path), original, feed, device)


def test_ddddocr_reads_what_onnxruntime_reads(device):
    model = fetched(public_models.from_wheel, "ddddocr", "1.6.1", "common_old.onnx")
    reference = zoo.reference_session(model)
    line = public_models.lines(1, 120)[0].mean(1, keepdims=True)
    feed = {reference.get_inputs()[0].name: np.pad(line, [(0, 0), (0, 0), (8, 8), (0, 0)], "edge")}
    got, expected = support.run(model, feed, device), reference.run(None, feed)
    assert expected[0].argmax(-1).any()
    np.testing.assert_array_equal(got[0].argmax(-1), expected[0].argmax(-1))
    assert agree.relative_error(got, expected) <= 2e-2


def kokoro():
    model = onnx.load(fetched(hf_hub_download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"))
    return model, {"input_ids": [[0, 50, 0]], "style": support.random_array((1, 256)) / 10, "speed": [8.0]}


def test_kokoro_gives_onnxruntimes_pitch_and_features(device):
    """The waveform is too sensitive to compare: ONNX Runtime's own changes wholly if `style` is scaled by 1.00001."""
    model, feed = kokoro()
    for node in model.graph.node:
        if node.name.endswith(("generator/f0_upsamp/Resize", "generator/ups.0/ConvTranspose")):
            model.graph.output.add(name=node.output[0])
    waveform, *got = support.run(model, feed, device)
    expected_waveform, *expected = zoo.reference_session(model.SerializeToString()).run(None, feed)
    assert len(got) == 2
    assert agree.relative_error(got, expected) <= 5e-2
    assert waveform.shape == expected_waveform.shape
    assert np.isfinite(waveform).all()


def magnifies_roundings(node):
    """Whether a node of Kokoro quantises, or works on the phase of its source."""
    is_of_phase = node.op_type in ("Sin", "CumSum") and "m_source" in node.name
    return is_of_phase or node.name.endswith("generator/Transpose_3") or node.op_type.startswith("DynamicQuantize")


def test_each_stage_of_kokoro_gives_onnxruntimes_answers_from_its_inputs(device):
    model, feed = kokoro()
    nodes = model.graph.node
    made = {name for node in nodes for name in node.output}
    # ONNX Runtime rounds an LSTM's state to 8 bits, and Steppe does not.
    recurrent = {node.output[0] for node in nodes if node.op_type == "DynamicQuantizeLSTM"}
    cuts = sorted(recurrent | {node.input[0] for node in nodes if magnifies_roundings(node)} & made)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in cuts)
    expected = zoo.reference_session(model.SerializeToString(), optimize=False).run(None, feed)
    for node in nodes:
        node.input[:] = [f"given {name}" if name in cuts else name for name in node.input]
    for name, array in zip(cuts, expected[1:], strict=True):
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(f"given {name}", element_type, array.shape))
        feed[f"given {name}"] = array
    for name, got, wanted in zip(["waveform", *cuts], support.run(model, feed, device), expected, strict=True):
        assert agree.relative_error([got], [wanted]) <= (2e-2 if name in recurrent else FLOAT32), name

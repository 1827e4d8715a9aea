"""The detectors' dense tensors. Matching detections is lenient, since rounding flips those near a threshold."""

import onnx
import pytest

import support
from bench import agree, zoo
from bench.workloads import recipes
from operator_cases import is_emulated

LAYERS = {"Conv", "ConvTranspose", "Gemm"}
# A layer that one of these reads is an inner one.
INNER = {"Add", "BatchNormalization", "Conv", "Mul", "Relu"}

pytestmark = pytest.mark.large


def with_outputs(model, names):
    model.graph.ClearField("output")
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return model.SerializeToString()


def dense_tensors(graph):
    """The pyramid's feature maps, and what each head gives."""
    inner = {name for node in graph.node if node.op_type in INNER for name in node.input}
    features = {node.input[0] for node in graph.node if node.op_type == "RoiAlign"}
    heads = {node.output[0] for node in graph.node if node.op_type in LAYERS} - inner
    assert len(features) == 4 and len(heads) >= 12
    return sorted(features | heads)


def fix_decisions(model, feed):
    """Makes constants of the indices, masks and boxes that ONNX Runtime finds, so that every run sees its regions."""
    deciders = {"TopK", "If", "NonMaxSuppression", "NonZero"}
    boxes = {node.input[1] for node in model.graph.node if node.op_type == "RoiAlign"}
    names = sorted(boxes | {name for node in model.graph.node if node.op_type in deciders for name in node.output})
    values = zoo.reference_session(with_outputs(model, names)).run(None, feed)
    fixed = {name: x for name, x in zip(names, values, strict=True) if x.dtype.kind != "f" or name in boxes}
    for node in model.graph.node:
        node.output[:] = [f"{name}/unused" if name in fixed else name for name in node.output]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in fixed.items())


@pytest.mark.parametrize("name", ["faster_rcnn", "mask_rcnn", "cascade_mask_rcnn"])
def test_feature_maps_and_heads_meet_the_dense_tolerance(name, device):
    if name != "mask_rcnn" and is_emulated("cuda"):
        pytest.skip("with no GPU, a similar model stands for it")
    model = recipes.load(name)
    feed = {model.graph.input[0].name: recipes.CASES[name]["800x1216" if device == "cuda" else "480x640"]()[0]}
    fix_decisions(model, feed)
    names = dense_tensors(model.graph)
    dense = with_outputs(model, names)
    expected = zoo.reference_session(dense).run(None, feed)
    assert all(tensor.size > 0 for tensor in expected)
    errors = {}
    for precision in agree.precisions(device):
        got = support.run(dense, feed, device, precision)
        errors[precision] = max(
            (agree.relative_error([a], [b]), key) for key, a, b in zip(names, got, expected, strict=True)
        )
    print(name, errors)
    assert all(error <= agree.allowed("dense", precision) for precision, (error, _) in errors.items()), errors

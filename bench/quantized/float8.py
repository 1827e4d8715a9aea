"""Puts a QuantizeLinear and a DequantizeLinear in e4m3 on both operands of each product with weights."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import zoo

LARGEST_CODE = 448
FIRST_OPSET = 19


def largest_magnitudes(model: onnx.ModelProto, names: list[str], feed: zoo.Feed) -> dict[str, np.ndarray]:
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    probe.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names)
    arrays = zoo.reference_session(probe.SerializeToString(), optimize=False).run(names, feed)
    return {name: np.abs(array).max() for name, array in zip(names, arrays, strict=True)}


def quantise(model: onnx.ModelProto, calibration: zoo.Feed) -> None:
    """Each tensor has one scale, which makes its largest magnitude the largest code."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    products = [node for node in graph.node if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights]
    peaks = largest_magnitudes(model, list(dict.fromkeys(node.input[0] for node in products)), calibration)
    for name in (node.input[1] for node in products):
        weight = numpy_helper.to_array(weights[name])
        peaks[name] = np.abs(weight.astype(np.float32)).max().astype(weight.dtype)
    graph.initializer.append(helper.make_tensor("float8_zero", onnx.TensorProto.FLOAT8E4M3FN, [], [0]))
    product_results = {node.output[0] for node in products}
    nodes = []
    for node in graph.node:
        for place, name in enumerate(node.input[:2] if product_results.intersection(node.output) else []):
            node.input[place] = f"{name}/rounded"
            if (peak := peaks.pop(name, None)) is None:
                continue
            scale = np.array(float(peak) / LARGEST_CODE, peak.dtype)
            graph.initializer.append(numpy_helper.from_array(scale, f"{name}/scale"))
            parameters = [f"{name}/scale", "float8_zero"]
            nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [f"{name}/codes"]))
            nodes.append(helper.make_node("DequantizeLinear", [f"{name}/codes", *parameters], [f"{name}/rounded"]))
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.ir_version = max(model.ir_version, onnx.IR_VERSION_2023_5_5)
    for opset in model.opset_import:
        if not opset.domain:
            opset.version = max(opset.version, FIRST_OPSET)

"""Damages one thing at a time in valid nodes of vendors' operators, packed weights and sequences.

Each result must run, or fail with an error that blames the model or its inputs. A crash ends the test run.
"""

import os
import random
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from operator_cases import f32, model_of, noise, op
from steppe import errors
from support import ROOT, run

sys.path.insert(0, str(ROOT / "tests" / "onnx"))
import test_contrib_operators as contrib
import test_deployment_operators as deployment
import test_sequences as sequences

ROUNDS = int(os.environ.get("STEPPE_FUZZ_ROUNDS", "12"))
INTEGERS = [-(2**63), -2, -1, 0, 1, 2, 3, 7, 17, 22, 2**31, 2**63 - 1]
TYPES = [np.float32, np.float16, np.int32, np.uint8, bool, ml_dtypes.int4, ml_dtypes.float8_e5m2]


def contrib_models():
    for table in contrib.TABLES.values():
        for call in table.calls:
            yield model_of([call], table.declared({}), 21)[0], table.feed(table.sizes[0])


def deployment_models():
    boxes, scores = deployment.candidates(1)
    limits = {"score_threshold": 0.4, "iou_threshold": 0.3}
    sampling = (noise(2, 4, 2, 3), np.array([[2, 2]]), np.array([0]), noise(2, 5, 2, 1, 4, 2), noise(2, 5, 2, 1, 4))
    calls = [
        *(own for own, _ in deployment.EQUIVALENTS),
        op(
            "TRT.EfficientNMS_TRT",
            boxes,
            scores,
            noise(1, 12, 4),
            outputs=4,
            max_output_boxes=5,
            box_coding=1,
            **limits,
        ),
        op("mmdeploy.TRTBatchedNMS", boxes, scores, outputs=3, topk=6, keep_topk=4, **limits),
        op("mmdeploy.MMCVMultiScaleDeformableAttention", *sampling),
        op("Crop", "x", border=[1, 2, 0, 1], scale=[2, 2]),
        op("ImageScaler", "x", bias=[1.0] * 4),
    ]
    feed = {"x": noise(2, 4, 6, 6)}
    return [(model_of([call], feed, 21)[0], feed) for call in calls]


def narrow_models():
    feed, scales = {"x": noise(7, 3)}, f32([[0.5, 1, 2], [0.25, 4, 1]])
    for dtype in (ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn):
        zeros, blocks = np.zeros((2, 3), dtype), {"axis": 0, "block_size": 4}
        for steps in (np.ones((7, 3), dtype), op("QuantizeLinear", "x", scales, zeros, **blocks)):
            yield model_of([op("DequantizeLinear", steps, scales, zeros, **blocks)], feed, 25)[0], feed


def sequence_models():
    return [(sequences.model_of(signature, body), feeds[0]) for signature, body, feeds in sequences.CASES.values()]


def graphs_in(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs_in(attribute.g)


def damage_tensor(tensor, choose):
    array = numpy_helper.to_array(tensor)
    changes = [
        lambda: array.ravel(),
        lambda: array[None],
        lambda: array.T,
        lambda: np.atleast_1d(array)[:-1],
        lambda: np.atleast_1d(array)[..., :1],
        lambda: np.atleast_1d(array)[..., :0],
        lambda: np.abs(array.astype(np.float32)).clip(0, 100).astype(choose(TYPES)),
        lambda: np.full(array.shape, choose([-9, -1, 0, 9])).astype(array.dtype),
    ]
    tensor.CopyFrom(numpy_helper.from_array(choose(changes)(), tensor.name))


def damage(model, generator):
    choose = generator.choice
    graph = choose(list(graphs_in(model.graph)))
    node = choose(graph.node)
    integers = [attribute for attribute in node.attribute if attribute.HasField("i") or attribute.ints]
    way = generator.randrange(6)
    if way == 0 and integers:
        attribute = choose(integers)
        if attribute.ints:
            attribute.ints[generator.randrange(len(attribute.ints))] = choose(INTEGERS)
        else:
            attribute.i = choose(INTEGERS)
    elif way == 1 and node.attribute:
        del node.attribute[generator.randrange(len(node.attribute))]
    elif way == 2 and node.input and node.op_type != "Loop":  # Without its count, a loop rightly never ends.
        names = [name for other in graph.node for name in other.input]
        node.input[generator.randrange(len(node.input))] = choose(["", choose(names)])
    elif model.graph.initializer:
        damage_tensor(choose(model.graph.initializer), choose)


@pytest.mark.parametrize("models", [contrib_models, deployment_models, narrow_models, sequence_models])
def test_a_damaged_node_runs_or_is_refused(models):
    generator, refusals = random.Random(0), 0
    for valid, feed in models():
        for _ in range(ROUNDS):
            model = onnx.ModelProto.FromString(valid.SerializeToString())
            damage(model, generator)
            try:
                run(model, feed)
            except errors.SteppeError as error:
                assert not isinstance(error, errors.Fail), f"{error}\n{onnx.printer.to_text(model.graph)[:2000]}"
                refusals += 1
    assert refusals > 0

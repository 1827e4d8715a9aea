"""The operators of TensorRT's plugins and of OpenMMLab, those that ONNX withdrew, and a user's own."""

import numpy as np
import onnx
import onnx.parser
import pytest

import steppe
from operator_cases import Table, f32, i32, i64, is_emulated, model_of, noise, op, ramp
from steppe import errors
from support import assert_close, model_from_text, onnxruntime_outputs, open_session, raises, run, run_program

IMAGES, BOXES, CLASSES = 2, 12, 3


def candidates(sets):
    generator = np.random.default_rng(sets)
    corner = generator.uniform(0, 0.6, (IMAGES, BOXES, sets, 2))
    boxes = np.concatenate([corner, corner + generator.uniform(0.2, 0.7, corner.shape)], -1)
    return f32(boxes), f32(generator.uniform(0, 1, (IMAGES, BOXES, CLASSES)))


def overlap_of(a, b, extra):
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + extra, 0))
    return shared / (np.prod(a[2:] - a[:2] + extra) + np.prod(b[2:] - b[:2] + extra) - shared)


def greedy_detections(boxes, scores, kept, overlap, background=-1, top=BOXES, agnostic=False, extra=0):
    """Counts, boxes, scores, classes and places, for a score threshold of 0.4."""
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    counts, classes, places = np.zeros((IMAGES, 1), np.int32), *np.full((2, IMAGES, kept), -1, np.int32)
    chosen, confidences = np.zeros((IMAGES, kept, 4), np.float32), np.zeros((IMAGES, kept), np.float32)
    for image in range(IMAGES):
        found = []
        for flat in np.argsort(-scores[image], axis=None):
            at = place, kind = divmod(flat, CLASSES)
            is_early = (scores[image, :, kind] > scores[image][at]).sum() < top
            rivals = [boxes[image][other] for other in found if agnostic or other[1] == kind]
            is_alone = all(overlap_of(boxes[image][at], rival, extra) <= overlap for rival in rivals)
            if scores[image][at] > 0.4 and kind != background and is_early and is_alone and len(found) < kept:
                row = image, len(found)
                chosen[row], confidences[row], classes[row], places[row] = (
                    boxes[image][at],
                    scores[image][at],
                    kind,
                    place,
                )
                found.append(at)
        counts[image] = len(found)
    return counts, chosen, confidences, classes, places


def run_call(call, feed, device="cpu"):
    declared = {name: (array.dtype, ["B", *array.shape[1:]]) for name, array in feed.items()}
    return run(model_of([call], declared, 13)[0], feed, device)


@pytest.mark.parametrize(("sets", "kept", "agnostic"), [(1, 5, 0), (CLASSES, 50, 0), (1, 20, 1), (CLASSES, 20, 1)])
def test_efficient_nms(device, sets, kept, agnostic):
    if is_emulated(device) and kept != 5:
        pytest.skip("not in an emulated GPU's sample")
    boxes, scores = candidates(sets)
    call = op("TRT.EfficientNMS_TRT", "boxes", "scores", outputs=4, score_threshold=0.4, iou_threshold=0.3,
              max_output_boxes=kept, background_class=1, class_agnostic=agnostic, plugin_version="1")  # fmt: skip
    counts, chosen, confidences, classes, _ = greedy_detections(boxes, scores, kept, 0.3, 1, agnostic=agnostic)
    got = run_call(call, {"boxes": boxes, "scores": scores}, device)
    assert_close(got, [counts, chosen, confidences, np.maximum(classes, 0)])


def test_efficient_nms_decodes_offsets_from_anchors_and_logits():
    (boxes, scores), anchors = candidates(1), np.abs(noise(1, BOXES, 4)) + f32(0.5)
    centre, size = (boxes[:, :, 0, :2] + boxes[:, :, 0, 2:]) / 2, boxes[:, :, 0, 2:] - boxes[:, :, 0, :2]
    offsets = np.concatenate([(centre - anchors[..., :2]) / anchors[..., 2:], np.log(size / anchors[..., 2:])], -1)
    call = op("EfficientNMS_TRT", "offsets", "logits", anchors, outputs=4, score_threshold=0.4, iou_threshold=0.3,
              max_output_boxes=6, box_coding=1, score_activation=1)  # fmt: skip
    got = run_call(call, {"offsets": offsets, "logits": np.log(scores / (1 - scores))})
    assert_close(got[:3], greedy_detections(boxes, scores, 6, 0.3)[:3])


@pytest.mark.parametrize(("sets", "normalised"), [(1, 1), (CLASSES, 0)])
def test_batched_nms(sets, normalised):
    boxes, scores = candidates(sets)
    call = op("BatchedNMSDynamic_TRT", "boxes", "scores", outputs=4, shareLocation=int(sets == 1), numClasses=CLASSES,
              backgroundLabelId=0, topK=4, keepTopK=9, scoreThreshold=0.4, iouThreshold=0.5, isNormalized=normalised,
              clipBoxes=normalised)  # fmt: skip
    counts, chosen, confidences, classes, _ = greedy_detections(boxes, scores, 9, 0.5, 0, 4, extra=1 - normalised)
    expected = [counts, np.minimum(chosen, 1) if normalised else chosen, confidences, f32(classes)]
    assert_close(run_call(call, {"boxes": boxes, "scores": scores}), expected)


def test_mmdeploys_batched_nms():
    boxes, scores = candidates(1)
    call = op("mmdeploy.TRTBatchedNMS", "boxes", "scores", outputs=3, num_classes=CLASSES, background_label_id=-1,
              topk=6, keep_topk=15, score_threshold=0.4, iou_threshold=0.3, is_normalized=0, clip_boxes=0,
              return_index=1)  # fmt: skip
    _, chosen, confidences, classes, places = greedy_detections(boxes, scores, 15, 0.3, top=6)
    expected = [np.concatenate([chosen, confidences[..., None]], -1), classes, places]
    assert_close(run_call(call, {"boxes": boxes, "scores": scores}), expected)


REGIONS, WEIGHT = f32([[1, 0.5, 1, 4, 3.5], [0, 2, 2, 2.5, 5]]), noise(2, 2, 3, 3)
FLAT_BOXES, FLAT_SCORES = candidates(1)[0][0, :, 0] * 9, candidates(1)[1][0, :, 0]
POOLING = {"output_height": 2, "output_width": 3, "spatial_scale": 0.9, "sampling_ratio": 2, "mode": "avg"}
SLIDING = {"stride": [1, 1], "dilation": [1, 1], "groups": 2, "deform_groups": 2}
# fmt: off
# Each vendor's operator, and the standard one that it equals.
EQUIVALENTS = [
    *[(op(f"{domain}.MMCVRoiAlign", "x", REGIONS, aligned=aligned, **POOLING),
       op("RoiAlign", "x", REGIONS[:, 1:], i64([1, 0]), coordinate_transformation_mode=origin, **POOLING))
      for domain, aligned, origin in (("mmcv", 1, "half_pixel"), ("mmdeploy", 0, "output_half_pixel"))],
    (op("mmdeploy.grid_sampler", "x", noise(2, 3, 3, 2), interpolation_mode=0, padding_mode=1, align_corners=1),
     op("GridSample", "x", noise(2, 3, 3, 2), padding_mode="border", align_corners=1)),
    (op("mmdeploy.MMCVDeformConv2d", "x", noise(2, 36, 6, 4), WEIGHT, padding=[1, 1, 0, 0], **SLIDING),
     op("DeformConv", "x", WEIGHT, noise(2, 36, 6, 4), pads=[1, 0, 1, 0], group=2, offset_group=2)),
    (op("mmcv.MMCVModulatedDeformConv2d", "x", noise(2, 36, 4, 6), noise(2, 18, 4, 6), WEIGHT, noise(2),
        padding=[0, 1], **SLIDING),
     op("DeformConv", "x", WEIGHT, noise(2, 36, 4, 6), noise(2), noise(2, 18, 4, 6), pads=[0, 1, 0, 1], group=2,
        offset_group=2)),
    (op("mmcv.NonMaxSuppression", FLAT_BOXES, FLAT_SCORES, iou_threshold=0.3, offset=1),
     op("Gather", op("NonMaxSuppression", FLAT_BOXES[None] + f32([0, 0, 1, 1]), FLAT_SCORES[None, None], i64(99),
                     f32(0.3)), i64(2), axis=1)),
]
# fmt: on


def test_openmmlabs_operators_equal_the_standard_ones(device):
    feed = {"x": noise(2, 4, 6, 6)}
    own, standard = (model_of(calls, feed, 21)[0] for calls in zip(*EQUIVALENTS, strict=True))
    assert_close(run(own, feed, device), onnxruntime_outputs(standard, feed))


def test_deformable_attention_equals_a_grid_sample_of_each_level(device):
    sizes, starts = [(3, 4), (2, 2)], [0, 12]
    feed = {
        "values": noise(2, 16, 2, 3),
        "places": noise(2, 5, 2, 2, 4, 2) / 2 + f32(0.5),
        "weights": noise(2, 5, 2, 2, 4),
    }
    expected = 0
    for level, ((height, width), start) in enumerate(zip(sizes, starts, strict=True)):
        image = feed["values"][:, start : start + height * width].transpose(0, 2, 3, 1).reshape(4, 3, height, width)
        grid = feed["places"][:, :, :, level].transpose(0, 2, 1, 3, 4).reshape(4, 5, 4, 2) * 2 - 1
        (samples,) = onnxruntime_outputs(model_of([op("GridSample", image, grid)], {}, 21)[0], {})
        expected += np.einsum("bhcqp,bqhp->bqhc", samples.reshape(2, 2, 3, 5, 4), feed["weights"][:, :, :, level])
    call = op(
        "mmdeploy.MMCVMultiScaleDeformableAttention",
        "values",
        i32(sizes),
        i32(starts),
        "places",
        "weights",
        im2col_step=64,
    )
    assert_close(run_call(call, feed, device), [expected.reshape(2, 5, 6)])


def test_the_withdrawn_operators(device):
    calls = [
        op("Affine", "x", alpha=2.0, beta=-1.0),
        op("ImageScaler", "x", scale=0.5, bias=[1.0, -1.0]),
        op("Crop", "x", border=[1, 2, 0, 1]),
        op("Crop", "x", border=[2, 1, 0, 0], scale=[2, 3]),
        op("Scale", "x", scale=3.0),
        op("ScaledTanh", "x", alpha=2.0, beta=0.5),
        op("ParametricSoftplus", "x", alpha=2.0, beta=0.5),
        op("DynamicSlice", "x", i64([1]), i64([-1]), i64([3])),
        op("ThresholdedRelu", "x", alpha=0.5),
    ]
    Table({"x": "N 2 H W"}, calls, [{"N": 2, "H": 5, "W": 6}], opset=8).check(device)


def test_dropout_that_is_left_on_drops_its_share_and_scales_the_rest(device):
    model = model_from_text(
        "g (float[N] x, float ratio, bool on) => (float[N] y, bool[N] kept) { y, kept = Dropout (x, ratio, on) }"
    )
    session, x = open_session(model, device), ramp(4000, start=1)
    runs = [session.run(None, {"x": x, "ratio": f32(0.25), "on": np.array(on)}) for on in (True, True, False)]
    for y, kept in runs[:2]:
        assert abs(kept.mean() - 0.75) < 0.04
        assert_close([y], [np.where(kept, x / f32(0.75), 0)])
    assert (runs[0][1] != runs[1][1]).any()
    assert_close(runs[2], [x, np.ones(4000, bool)])


HEADER = '<ir_version: 10, opset_import: ["" : 21, "mine" : 1]>'
USER = onnx.parser.parse_model(HEADER + "g (float[N] x) => (float[N] y) { t = mine.Shift <by=2.0> (x) y = Relu (t) }")
SHIFT = """<domain: "mine", opset_import: ["" : 21]>
    Shift <by> (v) => (w) { amount = Constant <value_float: float = @by> () w = Add (v, amount) }"""
LIBRARY = onnx.parser.parse_model(HEADER + "library () => () {}" + SHIFT)


def test_the_refusal_of_an_unknown_operator_says_how_to_supply_it():
    with raises(errors.NotImplemented, "can be supplied as an ONNX function: with functions= in Python"):
        open_session(USER)


def test_an_operator_is_supplied_as_a_function(device, tmp_path):
    onnx.save(LIBRARY, tmp_path / "own.onnx")
    provider = f"{device.upper()}ExecutionProvider"
    for functions in (onnx.parser.parse_function(SHIFT), [LIBRARY], LIBRARY.SerializeToString(), tmp_path / "own.onnx"):
        session = steppe.InferenceSession(USER.SerializeToString(), providers=[provider], functions=functions)
        assert_close(session.run(None, {"x": f32([-3, 1])}), [f32([0, 3])])
    assert len(steppe.explain(USER.SerializeToString(), target="sm_90", functions=LIBRARY)["kernels"]) == 1


def test_the_command_line_takes_functions(tmp_path):
    onnx.save(USER, tmp_path / "model.onnx")
    onnx.save(LIBRARY, tmp_path / "own.onnx")
    np.save(tmp_path / "x.npy", f32([-3, 1]))
    common = ["run", "model.onnx", "--device", "cpu", "--input", "x.npy", "--output", "out", "--functions"]
    assert run_program(*common, "own.onnx", cwd=tmp_path).returncode == 0
    assert_close([np.load(tmp_path / "out" / "y.npy")], [f32([0, 3])])
    assert (
        '"model.onnx" was given for its ONNX functions, but has none'
        in run_program(*common, "model.onnx", cwd=tmp_path).stderr
    )


def test_functions_of_the_wrong_type_are_an_error():
    with raises(errors.InvalidArgument, "functions holds a int"):
        steppe.InferenceSession(USER.SerializeToString(), functions=[3])

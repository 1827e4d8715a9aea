"""Operators against ONNX Runtime or onnx's evaluator, with symbolic and static extents and across opsets.

ONNX's node cases (test_node_cases.py) have static shapes, the newest opset and few combinations of attributes.
"""

import itertools

import numpy as np
import pytest

from operator_cases import Table, f16, f32, i32, i64, noise, op, sweep
from support import onnx_reference_outputs as evaluator
from support import random_array

END = np.iinfo(np.int64).max
ROWS = [{"N": 3, "M": 70}, {"N": 1, "M": 1}, {"N": 2, "M": 5}]
ROWS_OR_NONE = [*ROWS, {"N": 0, "M": 4}]
IMAGES = [{"N": 2, "H": 7, "W": 10}, {"N": 1, "H": 8, "W": 5}]
IMAGE = {"x": "N 4 H W"}
SAME = ["SAME_UPPER", "SAME_LOWER"]
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def cast(x, dtype):
    return op("CastLike", x, np.zeros((), dtype))


def dims(x, start, end):
    return op("Shape", x, start=start, end=end)


def join(*parts):
    return op("Concat", *parts, axis=0)


def channels_last(x):
    return op("Transpose", x, perm=[0, 2, 3, 1])


TABLES = {
    "unary": Table(
        {"x": "N M"},
        [
            op(name, "x")
            for name in """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
            HardSwish IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
            Softsign Sqrt Tan Tanh ThresholdedRelu""".split()
        ],
        ROWS_OR_NONE,
    ),
    "extreme_activations": Table(
        {"x": f32([-1e30, -200, -20, -1e-6, 0, 1e-6, 20, 200, 1e30])},
        [op(name, "x") for name in ["Elu", "Erf", "Gelu", "HardSwish", "Mish", "Sigmoid", "Softplus", "Tanh"]],
    ),
    "broadcasts": Table(
        {"a": "A 1 B", "b": "C D", "c": ""},
        [
            *(op(name, "a", "b") for name in ["Add", "Sub", "Div", "Greater", "LessOrEqual"]),
            *(op(name, "a", "b", "c") for name in ["Max", "Min", "Sum"]),
            op("Where", op("Less", "a", "c"), "b", "a"),
            op("Mod", "a", "b", fmod=1),
            op("Pow", op("Abs", "a"), "b"),
        ],
        [{"A": a, "B": b, "C": c, "D": d} for a, b, c, d in [(2, 5, 3, 5), (1, 1, 3, 4), (3, 4, 1, 1), (2, 0, 2, 1)]],
    ),
    "powers": Table(
        {"x": "N M", "n": (np.int64, "N M")},
        [op("Pow", base, f32(power)) for base in ["x", op("Abs", "x")] for power in [0, 1, 2, 3, -1, 0.5, -0.5, 1.5]]
        + [op("Pow", "x", i64([[[2]]])), op("Pow", "n", i32(3)), op("Pow", "n", f32(2)), op("Pow", "x", "n")],
        ROWS,
    ),
    "integers": Table(
        {"a": i64([-7, 7, -7, 7, 0, 100, -128, 2**40 + 3]), "b": i64([2, -2, -2, 2, 5, 7, 3, 11])},
        [
            op(name, cast("a", dtype), cast("b", dtype))
            for name in ["Add", "Mul", "Mod", "Max", "Less", "BitwiseXor"]
            for dtype in INTEGERS
        ]
        + [op("Div", cast("a", dtype), cast("b", dtype)) for dtype in [np.int32, np.int64]],
        reference=evaluator,
    ),
    "casts": Table(
        {"x": f32([0, 0.4, 1, 2.5, 3.9, 100.25])},
        [
            cast(cast("x", a), b)
            for a, b in itertools.permutations([bool, np.uint8, np.int64, np.float16, np.double], 2)
        ],
    ),
    "halves": Table(
        {"x": (np.float16, "N 8 M")},
        [
            op("Gelu", "x"),
            op("Softmax", "x"),
            op("ReduceMean", "x", i64([2])),
            op("LayerNormalization", op("Transpose", "x", perm=[0, 2, 1]), f16(noise(8)), f16(noise(8, seed=1))),
            op("Conv", "x", f16(noise(3, 8, 3)), pads=[1, 1]),
            op("MatMul", f16(noise(5, 8)), "x"),
        ],
        ROWS,
        atol=5e-3,
    ),
    "softmax": Table(
        {"x": "N 3 M"},
        [call for name in ["Softmax", "LogSoftmax", "Hardmax"] for call in sweep(name, "x", axis=[None, 0, 1])],
        ROWS,
    ),
    "reductions": Table(
        {"x": "N 3 M"},
        [
            op(f"Reduce{name}", "x", axes, keepdims=keep)
            for name in REDUCTIONS
            for axes, keep in [(None, 0), (i64([-1]), 1), (i64([0, 2]), 0), (i64([1]), 0)]
        ]
        + [op("ReduceSum", "x", i64([2, -1]))],
        ROWS,
    ),
    "extremes_with_ties": Table(
        {"x": (np.int32, "N 3 M")},
        [
            call
            for name in ["ArgMax", "ArgMin"]
            for call in sweep(name, "x", axis=[0, 1, -1], keepdims=[0, 1], select_last_index=[0, 1])
        ],
        ROWS,
    ),
    "running_totals": Table(
        {"x": (np.int64, "N M")},
        [call for axis in [0, -1] for call in sweep("CumSum", "x", i64(axis), exclusive=[0, 1], reverse=[0, 1])],
        [{"N": 2, "M": 3000}, {"N": 65, "M": 1}, {"N": 1, "M": 1024}, {"N": 3, "M": 0}],
    ),
    "shapes": Table(
        {"x": "N 6 M"},
        [
            op("Reshape", "x", i64([0, -1, 3])),
            op("Reshape", "x", join(dims("x", 2, 3), i64([2, -1]))),
            *sweep("Flatten", "x", axis=[0, 1, -1, 3]),
            op("Squeeze", "x"),
            op("Squeeze", op("Unsqueeze", "x", i64([-1, 1])), i64([1])),
            op("Expand", op("Unsqueeze", "x", i64([1])), join(i64([2, 1]), dims("x", 2, 3), i64([1, 1]))),
            op("Tile", "x", join(i64([2, 1]), dims("x", 0, 1))),
            op("ConstantOfShape", op("Shape", "x")),
            op("Range", op("Size", "x"), i64(2), i64(-5)),
            op("Range", f32(0.5), cast(op("Size", "x"), np.float32), f32(7.25)),
            op("EyeLike", op("Flatten", "x"), k=1),
            op("Trilu", "x", i64(-1), upper=0),
        ],
        ROWS,
    ),
    "slices": Table(
        {"x": "2 M"},
        [
            op("Slice", "x", i64([start]), i64([end]), i64([1]), i64([step]))
            for start, end, step in itertools.product([0, 2, -1, -9, END], [0, 3, -2, 99, -END], [1, 3, -1, -2])
        ],
        [{"M": extent} for extent in [7, 0, 1, 2, 12]],
    ),
    "splits_and_joins": Table(
        {"x": "N 6 M", "y": "N K M"},
        [
            op("Split", "x", i64([1, 0, 5]), axis=1, outputs=3),
            op("Split", "x", axis=-1, num_outputs=2, outputs=2),
            op("Concat", "x", "y", "x", axis=1),
            op("Concat", op("Transpose", "y"), op("Relu", op("Transpose", "x")), axis=-2),
        ],
        [{"N": 2, "M": 7, "K": 3}, {"N": 1, "M": 2, "K": 0}],
    ),
    "pads": Table(
        IMAGE,
        [
            op("Pad", "x", i64(pads), f32(1.5), i64([2, -1]), mode=mode)
            for mode in ["constant", "reflect", "edge", "wrap"]
            for pads in [[1, 2, 3, 0], [0, 4, 0, 4], [-1, 2, 1, -2]]
        ]
        + [op("CenterCropPad", "x", i64([4, 13]), axes=[2, 3])],
        IMAGES,
    ),
    "gathers": Table(
        {"x": "10 N 10", "i": (np.int64, "M 2"), "j": (np.int32, "3 N M")},
        [
            *sweep("Gather", "x", op("Sub", "i", i64(5)), axis=[0, -1]),
            op("Gather", "x", i64(-1), axis=1),
            op("GatherElements", "x", "j", axis=2),
            op("GatherND", op("Transpose", "x", perm=[0, 2, 1]), "i"),
            op("OneHot", op("Sub", "i", i64(4)), i64(5), f32([-1, 2]), axis=1),
            op(
                "ReverseSequence",
                "x",
                op("Min", op("Range", i64(9), i64(-1), i64(-1)), dims("x", 1, 2)),
                batch_axis=0,
                time_axis=1,
            ),
        ],
        ROWS,
    ),
    "pixel_shuffles": Table(
        {"x": "N 8 H W"},
        [*sweep("DepthToSpace", "x", blocksize=[2], mode=["DCR", "CRD"]), op("SpaceToDepth", "x", blocksize=2)],
        [{"N": 2, "H": 4, "W": 6}, {"N": 1, "H": 2, "W": 2}],
    ),
    "convolutions": Table(
        IMAGE,
        [
            *sweep("Conv", "x", noise(6, 4, 3, 2), noise(6), strides=[[1, 1], [2, 3]], auto_pad=["VALID", *SAME]),
            *sweep("Conv", "x", noise(6, 2, 2, 3), group=[2], dilations=[[1, 1], [3, 2]], pads=[None, [2, 0, 1, 3]]),
            *sweep("Conv", "x", noise(8, 1, 3, 3), noise(8), group=[4], strides=[[1, 2]], pads=[[1] * 4, [4] * 4]),
            op("Conv", "x", noise(5, 4, 1, 1), strides=[2, 2], auto_pad="SAME_UPPER"),
            op("Conv", op("Reshape", "x", i64([0, 4, -1])), noise(3, 4, 5), strides=[2], pads=[2, 1]),
            op("Conv", op("Unsqueeze", "x", i64([1])), noise(3, 1, 2, 3, 3), pads=[0, 1, 1, 1, 0, 1]),
        ],
        IMAGES,
    ),
    "transposed_convolutions": Table(
        IMAGE,
        [
            *(
                call
                for weight in [noise(4, 3, 2, 2), noise(4, 3, 3, 5)]
                for call in sweep(
                    "ConvTranspose",
                    "x",
                    weight,
                    noise(6),
                    group=[2],
                    strides=[[1, 2], [2, 3]],
                    dilations=[[1, 1], [2, 2]],
                    pads=[None, [1, 0, 2, 3]],
                    output_padding=[None, [0, 1]],
                )
            ),
            *sweep("ConvTranspose", "x", noise(4, 2, 3, 4), strides=[[2, 2], [1, 3]], auto_pad=["VALID", *SAME]),
            *sweep("ConvTranspose", "x", noise(4, 2, 3, 3), strides=[[2, 2]], output_shape=[[14, 10]]),
            op("ConvTranspose", op("Reshape", "x", i64([0, 4, -1])), noise(4, 1, 8), strides=[4], pads=[2, 2]),
            op("ConvTranspose", op("Unsqueeze", "x", i64([1])), noise(1, 2, 2, 3, 1), strides=[2, 2, 2]),
        ],
        IMAGES,
    ),
    "pools": Table(
        IMAGE,
        [
            call
            for name, own in [("MaxPool", {}), ("AveragePool", {"count_include_pad": [0, 1]}), ("LpPool", {"p": [3]})]
            for call in sweep(
                name,
                "x",
                kernel_shape=[[3, 2]],
                strides=[[1, 1], [2, 3]],
                pads=[None, [1, 0, 2, 1]],
                dilations=[None, [2, 1]],
                ceil_mode=[0, 1],
                **own,
            )
            + sweep(name, "x", kernel_shape=[[3, 4]], strides=[[2, 3]], auto_pad=SAME, **own)
        ]
        + [op(f"Global{name}Pool", "x") for name in ["Max", "Average", "Lp"]],
        IMAGES,
    ),
    "max_pool_indices": Table(
        {"x": (np.uint8, "N 3 H W")},
        sweep("MaxPool", "x", outputs=2, kernel_shape=[[2, 3]], strides=[[2, 1]], storage_order=[0, 1]),
        IMAGES,
    ),
    "resize_by_scales": Table(
        IMAGE,
        [
            call
            for scales in [[2, 3], [0.5, 0.75], [1.7, 1]]
            for mode, roundings in [("nearest", ["round_prefer_floor", "floor"]), ("linear", [None]), ("cubic", [None])]
            for call in sweep(
                "Resize",
                "x",
                None,
                f32([1, 1, *scales]),
                mode=[mode],
                nearest_mode=roundings,
                coordinate_transformation_mode=["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"],
            )
        ],
        IMAGES,
        atol=1e-4,
    ),
    "resize_to_sizes": Table(
        IMAGE,
        [
            call
            for sizes in [[13, 3], [1, 16]]
            for call in [
                *sweep(
                    "Resize", "x", None, None, i64(sizes), axes=[[2, 3]], nearest_mode=["ceil", "round_prefer_ceil"]
                ),
                *sweep(
                    "Resize", "x", None, None, i64(sizes), axes=[[3, 2]], mode=["linear", "cubic"], antialias=[0, 1]
                ),
                op("Resize", "x", None, None, i64(sizes), axes=[2, 3], mode="cubic", exclude_outside=1),
                op("Resize", "x", None, None, i64(sizes), axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
            ]
        ]
        + [op("Resize", channels_last("x"), None, None, op("Mul", op("Shape", channels_last("x")), i64([1, 2, 4, 1])))],
        IMAGES,
        reference=evaluator,
        atol=1e-4,
    ),
    "grid_samples": Table(
        {"x": "N 3 H W", "grid": "N 4 H 2"},
        sweep(
            "GridSample",
            "x",
            "grid",
            mode=["linear", "nearest", "cubic"],
            padding_mode=["zeros", "border", "reflection"],
            align_corners=[0, 1],
        ),
        IMAGES,
        atol=1e-4,
    ),
    "deformed_convolutions": Table(
        {"x": "N 4 H W", "offset": "N 36 H W", "mask": "N 18 H W"},
        [op("DeformConv", "x", noise(6, 2, 3, 3), "offset", noise(6), "mask", group=2, offset_group=2, pads=[1] * 4)],
        IMAGES,
    ),
    "normalizations": Table(
        IMAGE,
        [
            op("BatchNormalization", "x", noise(4), noise(4, seed=1), noise(4, seed=2), abs(noise(4, seed=3))),
            op("InstanceNormalization", "x", noise(4), noise(4, seed=1)),
            op("GroupNormalization", "x", noise(4), noise(4, seed=1), num_groups=2),
            op("LayerNormalization", channels_last("x"), noise(4), noise(4, seed=1), outputs=3),
            *sweep("LpNormalization", "x", p=[1, 2], axis=[1, -1]),
            op("LRN", "x", size=3, alpha=0.1),
            op("MeanVarianceNormalization", "x"),
        ],
        IMAGES,
    ),
    "matrices": Table(
        {"a": "N 1 M 5", "b": "3 5 M", "c": "M 5", "v": "5"},
        [
            *(op("MatMul", *pair) for pair in ["ab", "av", "vb", "vv", "cb", "bc"]),
            op("MatMul", "a", noise(5, 9)),
            op("Gemm", "c", "c", f32(2), transB=1, alpha=0.5),
            op("Gemm", "c", "c", "v", transA=1, beta=-2.0),
            op("Det", op("Add", op("MatMul", "b", "c"), f32(np.eye(5) * 20))),
        ],
        [*ROWS, {"N": 2, "M": 0}],
        reference=evaluator,
        rtol=1e-3,
        atol=1e-4,
    ),
    "einsum": Table(
        {"a": "N M 4", "b": "N 4 M", "c": "M M"},
        [
            op("Einsum", *inputs, equation=equation)
            for equation, inputs in {
                "bij,bjk->bik": "ab",
                "...ij,...jk": "ab",
                "bij,bji->": "ab",
                "bij, bji -> jb": "ab",
                "bij,ik,bjk->kb": "acb",
                "...i,ii->i...": "bc",
                "ii": "c",
                "bij,kl->lb": "ac",
                "zYx": "a",
            }.items()
        ],
        [{"N": 2, "M": 6}, {"N": 1, "M": 1}],
        reference=evaluator,
    ),
    "attention": Table(
        {"q": "N 4 S 8", "k": "N 2 T 8", "v": "N 2 T 6", "mask": (bool, "S T"), "bias": "N 1 S T"},
        [call for mask in [None, "mask", "bias"] for call in sweep("Attention", "q", "k", "v", mask, is_causal=[0, 1])],
        [{"N": 2, "S": 5, "T": 9}, {"N": 1, "S": 7, "T": 2}],
        opset=23,
        reference=evaluator,
    ),
    "quantized": Table(
        {"x": "N 4 H W", "q": (np.uint8, "N 4 H W")},
        [
            op("QuantizeLinear", "x", f32([0.01, 0.02, 0.5, 1]), np.int8([0, -5, 100, 1])),
            op("DequantizeLinear", "q", f32([0.01, 0.02, 0.5, 1]), np.uint8([0, 5, 100, 1])),
            op("DynamicQuantizeLinear", "x", outputs=3),
            op("ConvInteger", "q", random_array((3, 4, 2, 2), np.uint8) * 25, np.uint8(200), pads=[1, 0, 0, 1]),
            op("MatMulInteger", channels_last("q"), random_array((4, 5), np.int8) * 14, np.uint8(3), np.int8(range(5))),
        ],
        IMAGES,
    ),
    "signals": Table(
        {"x": "N M 1", "z": "N M 2"},
        [
            *sweep("DFT", "z", inverse=[0, 1]),
            op("DFT", "x", i64(16), onesided=1),
            op("STFT", "x", i64(3), op("HannWindow", i64(8))),
        ],
        [{"N": 2, "M": 21}, {"N": 1, "M": 8}],
        atol=1e-4,
    ),
    "opset_9": Table(
        IMAGE,
        [
            op("Slice", "x", starts=[1, -3], ends=[END, -1], axes=[1, 3]),
            op("Pad", "x", pads=[0, 0, 1, 2, 0, 0, 2, 1], value=3.0),
            op("Clip", "x", min=-0.5),
            op("Squeeze", op("Unsqueeze", "x", axes=[0, 3]), axes=[0]),
            op("Split", "x", axis=1, split=[3, 1], outputs=2),
            op("Dropout", "x", ratio=0.3),
            *(op(f"Reduce{name}", "x", axes=[1, 3]) for name in REDUCTIONS),
            *(op(name, "x", axis=axis) for name in ["Softmax", "LogSoftmax", "Hardmax"] for axis in [None, 2]),
            *sweep("Upsample", "x", f32([1, 1, 2, 1.5]), mode=["nearest", "linear"]),
        ],
        IMAGES,
        opset=9,
    ),
    "opset_10": Table(IMAGE, sweep("Resize", "x", f32([1, 1, 0.6, 2.5]), mode=["nearest", "linear"]), IMAGES, opset=10),
    "opset_11": Table(
        IMAGE,
        [
            op("Resize", "x", f32([]), f32([]), join(op("Slice", op("Shape", "x"), i64([0]), i64([2])), i64([9, 4]))),
            op("Resize", "x", f32([]), f32([1, 1, 2, 1.5]), coordinate_transformation_mode="tf_half_pixel_for_nn"),
            op("Clip", "x", None, f32(0.5)),
        ],
        IMAGES,
        opset=11,
    ),
    "opset_7": Table(
        {"x": "N 2 3"},
        [
            op("Upsample", "x", scales=[1.0, 1.0, 2.0]),
            op("BatchNormalization", "x", *(abs(noise(2, 3, seed=seed)) for seed in range(4)), spatial=0),
        ],
        [{"N": 2}, {"N": 1}],
        opset=7,
    ),
    "opset_6": Table(
        {"x": "2 3 4"},
        [op("Add", "x", f32([1, 2, 3]), broadcast=1, axis=1), op("PRelu", "x", f32([1, 2, 3]))],
        opset=6,
        reference=lambda _, feed: [feed["x"] + (k := f32([[1], [2], [3]])), np.minimum(feed["x"], feed["x"] * k)],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_operators_match_the_reference(device, name):
    TABLES[name].check(device)

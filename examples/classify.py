"""Classifies a picture with a trained ResNet-18, and prints the top five classes, the device and the time.

The weights are timm's resnet18.a1_in1k (Apache-2.0), from Hugging Face. They are written into an ONNX graph here,
which spares the download of PyTorch.
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import steppe

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
CLASS_NAMES = "microsoft/resnet-50", "config.json"  # timm's files do not list ImageNet's classes.
PICTURE = Path(__file__).parent / "pictures" / "cat.jpg"
PROVIDERS = {"auto": None, "cuda": ["CUDAExecutionProvider"], "cpu": ["CPUExecutionProvider"]}
# How the model's pictures were prepared.
SIDE, CROP_SHARE = 224, 0.95
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


def export(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """A ResNet of basic blocks, from weights under timm's names."""
    nodes: list[onnx.NodeProto] = []

    def add(op: str, name: str, *inputs: str, **attributes: int | list[int]) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name, None, None, None, **attributes))
        return name

    def conv_norm(x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", conv, x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *parts)

    x = add("Relu", "act1", conv_norm("image", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted(name.removesuffix(".conv2.weight") for name in weights if name.endswith(".conv2.weight")):
        halves = f"{block}.downsample.0.weight" in weights
        y = add("Relu", f"{block}.act1", conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.add", y, shortcut))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "global_pool", x))
    add("Softmax", "probabilities", add("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1))

    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["N", 3, "H", "W"])],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, ["N", len(weights["fc.bias"])])],
        [numpy_helper.from_array(weights[name], name) for node in nodes for name in node.input if name in weights],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def trained_model() -> bytes:
    return export(load_file(hf_hub_download(*WEIGHTS))).SerializeToString()


def class_names() -> list[str]:
    synonyms = json.loads(Path(hf_hub_download(*CLASS_NAMES)).read_text())["id2label"]
    return [synonyms[str(index)].split(",")[0] for index in range(len(synonyms))]


def prepare(path: Path) -> np.ndarray:
    """The middle of the picture as a normalised [1, 3, SIDE, SIDE] array."""
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    width, height = (int(SIDE / CROP_SHARE) * side // min(picture.size) for side in picture.size)
    left, top = round((width - SIDE) / 2), round((height - SIDE) / 2)
    middle = picture.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    return ((np.asarray(middle, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None].copy()


def classify(args: argparse.Namespace) -> None:
    feed = {"image": prepare(args.picture)}
    model, names = trained_model(), class_names()
    if args.save:
        args.save.write_bytes(model)

    warnings.filterwarnings("ignore", "Steppe runs this model on the CPU")  # That is printed below.
    stamps = [time.perf_counter()]
    session = steppe.InferenceSession(model, providers=PROVIDERS[args.device], precision=args.precision)
    stamps.append(time.perf_counter())
    for _ in range(21):
        probabilities = session.run(None, feed)[0][0]
        stamps.append(time.perf_counter())
    load, first, *later = np.diff(stamps) * 1e3

    print(f"{args.picture.name}, by {WEIGHTS[0]}:")
    for index in np.argsort(-probabilities)[:5]:
        print(f"  {probabilities[index]:6.1%}  {names[index]}")
    print(f"Device: {session.device} ({session.device_reason})")
    print(f"Time: {statistics.median(later):.2f} ms a call; the first took {first:.2f} ms, and loading {load:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=PICTURE)
    parser.add_argument("--device", choices=PROVIDERS, default="auto")
    parser.add_argument("--precision", choices=["tf32", "fp32", "fp16"], default="tf32")
    parser.add_argument("--save", type=Path, metavar="FILE", help="also write the ONNX model here")
    try:
        classify(parser.parse_args())
    except (OSError, steppe.SteppeError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()

"""Exports heavy models without their large weights, for tests that only plan them. It needs no GPU.

python -m bench.heavy.skeleton tests/data/graphs diffusion_unet vae_decoder unet3d qwen_prefill
"""

import lzma
import math
import tempfile
import warnings
from pathlib import Path

import onnx
import torch

from bench.harness import command_line
from bench.heavy import export, models
from bench.workloads import recipes

MOST_KEPT_ELEMENTS = 64


def on_small_inputs(name: str) -> models.Made:
    """The whole model, with every extent of its pictures or tokens open."""
    if name.startswith("qwen"):
        return models.qwen(8, 8, toy=False)
    model, feed, axes = models.MODELS[name](False)
    key, picture = next(iter(feed.items()))
    side = 8 if picture.ndim == 4 else 32  # The least that survives the models' strides.
    feed[key] = picture[(slice(None), slice(None), *[slice(side)] * (picture.ndim - 2))].contiguous()
    axes[key] |= {axis: f"side{axis}" for axis in range(2, picture.ndim)}
    return model, feed, axes


def skeleton_of(name: str) -> bytes:
    """A tensor that is left out has a `doc_string`, as in the workloads' skeletons."""
    model, feed, axes = on_small_inputs(name)
    inputs = tuple(export.in_halves(feed).values())
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.onnx"
        torch.onnx.export(
            model.eval().half(), inputs, file, dynamo=False, opset_version=18, input_names=list(feed), dynamic_axes=axes
        )
        proto = onnx.load(file)
    for tensor in recipes.tensors(proto.graph):
        if math.prod(tensor.dims) > MOST_KEPT_ELEMENTS:
            tensor.ClearField("raw_data")
            tensor.doc_string = "left out"
    return lzma.compress(proto.SerializeToString())


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="+", choices=models.MODELS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        (options.out / f"{name}.onnx.xz").write_bytes(skeleton_of(name))


if __name__ == "__main__":
    main()

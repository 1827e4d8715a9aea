"""Writes exported models without their large weights, for tests that only plan them.

python -m bench.heavy.skeleton tests/data/graphs /tmp/steppe-bench/heavy/vae_decoder...
"""

import lzma
import math
from pathlib import Path

import onnx

from bench.harness import command_line
from bench.workloads import recipes

MOST_KEPT_ELEMENTS = 64


def skeleton_of(file: Path) -> bytes:
    """A tensor that is left out has a `doc_string`, as in the workloads' skeletons."""
    model = onnx.load(file)
    for tensor in recipes.tensors(model.graph):
        if math.prod(tensor.dims) > MOST_KEPT_ELEMENTS and tensor.data_type == onnx.TensorProto.FLOAT16:
            tensor.ClearField("raw_data")
            tensor.doc_string = "left out"
    return lzma.compress(model.SerializeToString())


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for folder in options.models:
        (options.out / f"{folder.name}.onnx.xz").write_bytes(skeleton_of(folder / "model.onnx"))


if __name__ == "__main__":
    main()

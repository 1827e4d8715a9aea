"""Real exports, for tests that only plan them."""

import lzma
import math

import onnx

from bench.workloads import recipes
from support import ROOT

GRAPHS = ROOT / "tests" / "data" / "graphs"


def without_weights(skeleton, folder):
    """Planning reads no large weight, so those that the skeleton leaves out all lie in one sparse file."""
    model = onnx.load_from_string(lzma.decompress(skeleton.read_bytes()))
    end = 0
    for tensor in recipes.tensors(model.graph):
        if tensor.doc_string:
            length = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
            tensor.raw_data = b""
            onnx.external_data_helper.set_external_data(tensor, "weights", end, length)
            tensor.ClearField("raw_data")
            end += length
    with open(folder / "weights", "wb") as weights:
        weights.truncate(end)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return model

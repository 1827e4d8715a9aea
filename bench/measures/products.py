"""Products alone, in float16 with a constant weight, beside cuBLAS. Rates are in TFLOP/s.

Steppe's time for a product is the difference between a chain of nine and a single one. PyTorch's is that of a CUDA
graph of 32. Every product of a chain has the same shape, reads the same input and waits for the one before.
`portable_products` forces mma.sync, and its peer is Triton with the same instructions.
"""

from functools import partial

import numpy as np
import onnx.parser
from onnx import numpy_helper

from bench import agree, record
from bench.harness import command_line
from bench.measures.rates import is_portable, kernels_of, steppe_layer, torch_milliseconds

# M, N and K.
SHAPES = [(3072, 2304, 768), (3072, 768, 3072), (12544, 3072, 768), (8192, 1024, 4096), (8192, 4096, 1024)]
TOY_DIVISOR = 32
CHECKED_ROWS = 64


def chain(m: int, weight: np.ndarray, layers: int) -> bytes:
    """Each product's bias is the first row of the one before, since its result does not have its input's shape.

    The row is cut from the flattened result. Of a matrix that is only cropped, Steppe would store just that row.
    """
    k, n = weight.shape
    steps = " ".join(
        f"p{i} = MatMul(x, w{i}) f{i} = Reshape(y{i - 1}, flat) b{i} = Slice(f{i}, zero, n) y{i} = Add(p{i}, b{i})"
        for i in range(1, layers)
    )
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float16[{m},{k}] x) => (float16[{m},{n}] y{layers - 1})
          <int64[1] zero = {{0}}, int64[1] n = {{{n}}}, int64[1] flat = {{-1}}> {{
            y0 = MatMul(x, w0)  {steps} }}""")
    # Products with equal weights would be merged.
    model.graph.initializer.extend(numpy_helper.from_array(np.roll(weight, i, 0), f"w{i}") for i in range(layers))
    return model.SerializeToString()


def cublas_milliseconds(x: np.ndarray, weight: np.ndarray) -> float:
    """With the weight laid out as in a linear layer."""
    import torch

    a, b = (torch.from_numpy(np.ascontiguousarray(matrix)).cuda() for matrix in (x, weight.T))
    return torch_milliseconds(partial(torch.matmul, a, b.T))


def triton_milliseconds(x: np.ndarray, weight: np.ndarray) -> float:
    from bench.measures import triton_product

    return triton_product.milliseconds(x, weight)


def measure(m: int, n: int, k: int, device: str, with_peer: bool, portable: bool) -> dict[str, object]:
    random = np.random.default_rng(0)
    x, weight = (random.standard_normal(shape, np.float32).astype(np.float16) for shape in ((m, k), (k, n)))
    milliseconds, (y,) = steppe_layer(partial(chain, m, weight), {"x": x}, device)
    rows = np.linspace(0, m - 1, CHECKED_ROWS, dtype=int)
    work = 2e-9 * m * n * k
    peer, time_peer = ("Triton", triton_milliseconds) if portable else ("cuBLAS", cublas_milliseconds)
    return {
        "Error": agree.relative_error([y[rows]], [x[rows].astype(np.float32) @ weight.astype(np.float32)]),
        "Steppe": work / milliseconds,
        peer: work / time_peer(x, weight) if with_peer else "",
    }


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--alone", action="store_true", help="time no peer")
    parser.add_argument("--toy", action="store_true", help="small shapes on the CPU, to try the suite with no GPU")
    record.add_options(parser)
    options = parser.parse_args(arguments)
    device = "cpu" if options.toy else "cuda"
    recorder = record.start(parser, suite, device, options)
    for shape in SHAPES:
        m, n, k = (extent // TOY_DIVISOR if options.toy else extent for extent in shape)
        with kernels_of(suite):
            figures = measure(m, n, k, device, not (options.alone or options.toy), is_portable(suite))
        recorder.add_measure(f"{m} x {n} x {k}", figures)
    return 0

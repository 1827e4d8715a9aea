"""Attention alone, in float16, beside PyTorch's cuDNN and FlashAttention-2 kernels. Rates are in TFLOP/s.

Steppe's time for a layer is the difference between a chain of nine and a single one, which leaves out the call and the
one pass over the mask. PyTorch's is that of a CUDA graph of 32. A rate counts only the scores that the mask leaves,
but for a padding mask, which counts as none.
"""

from functools import partial

import numpy as np
import onnx.parser

from bench import agree, record
from bench.harness import command_line
from bench.measures.rates import kernels_of, steppe_layer, torch_milliseconds

# Batch, heads, length, head size, and the mask.
SHAPES = [
    *(
        (*shape, mask)
        for shape in [(64, 12, 197, 64), (8, 12, 384, 64), (16, 16, 512, 64), (8, 12, 1500, 64), (2, 8, 4096, 40)]
        for mask in ("none", "padding")
    ),
    (1, 14, 2048, 64, "causal"),
    (1, 32, 4096, 128, "causal"),
    (1, 16, 4096, 64, "window"),
    (2, 8, 2048, 256, "none"),
    (1, 1, 4096, 512, "none"),
]


def visible(kind: str, batch: int, length: int) -> np.ndarray:
    query, key = np.ogrid[:length, :length]
    if kind == "padding":
        return key < np.linspace(length, 0.75 * length, batch).reshape(-1, 1, 1, 1)
    return (key <= query if kind == "causal" else abs(key - query) <= 64)[None, None]


def chain(layers: int, heads: int, size: int, seen: np.ndarray | None) -> bytes:
    """Each layer's result is the next one's queries."""
    mask = "" if seen is None else f", float16[{'B,1,1' if seen.shape[2] == 1 else '1,1,L'},L] mask"
    steps = " ".join(
        f"p{i} = MatMul(q{i}, keys) s{i} = Mul(p{i}, scale) m{i} = {f'Add(s{i}, mask)' if mask else f'Identity(s{i})'} "
        f"w{i} = Softmax(m{i}) q{i + 1} = MatMul(w{i}, v)"
        for i in range(layers)
    )
    inputs = ", ".join(f"float16[B,{heads},L,{size}] {name}" for name in ("q0", "k", "v"))
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g ({inputs}{mask}) => (float16[B,{heads},L,{size}] q{layers}) <float wide = {{{size**-0.5}}}> {{
            scale = Cast<to=10>(wide)  keys = Transpose<perm=[0,1,3,2]>(k)  {steps} }}""").SerializeToString()


def measure(batch: int, heads: int, length: int, size: int, kind: str, with_peers: bool) -> dict[str, object]:
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    seen = None if kind == "none" else visible(kind, batch, length)
    q, k, v = torch.randn(3, batch, heads, length, size, device="cuda").half()
    feed = {name: x.cpu().numpy() for name, x in (("q0", q), ("k", k), ("v", v))}
    if seen is not None:
        feed["mask"] = np.where(seen, 0, np.finfo(np.float16).min).astype(np.float16)
    milliseconds, outputs = steppe_layer(lambda layers: chain(layers, heads, size, seen), feed)
    attend = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v)
    expected = attend(attn_mask=None if seen is None else torch.from_numpy(seen).cuda()).cpu().numpy()
    work = 4e-9 * batch * heads * length**2 * size * (1 if seen is None or kind == "padding" else float(seen.mean()))
    figures: dict[str, object] = {"Error": agree.relative_error(outputs, [expected]), "Steppe": work / milliseconds}
    for name, backend in (("cuDNN", SDPBackend.CUDNN_ATTENTION), ("FlashAttention-2", SDPBackend.FLASH_ATTENTION)):
        figures[name] = ""
        if with_peers and kind in ("none", "causal") and size <= 256:
            with sdpa_kernel(backend):
                figures[name] = work / torch_milliseconds(partial(attend, is_causal=kind == "causal"))
    return figures


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--alone", action="store_true", help="time no peer")
    record.add_options(parser)
    options = parser.parse_args(arguments)
    recorder = record.start(parser, suite, "cuda", options)
    for batch, heads, length, size, kind in SHAPES:
        label = f"{batch} x {heads} x {length} x {size}" + ("" if kind == "none" else f", {kind}")
        with kernels_of(suite):
            recorder.add_measure(label, measure(batch, heads, length, size, kind, not options.alone))
    return 0

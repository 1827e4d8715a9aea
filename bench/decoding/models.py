"""Decoders with seeded weights, which need neither a network nor PyTorch."""

import lzma
import math
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bench import zoo
from bench.record import ROOT
from bench.workloads import recipes
from examples import generate

SMOLLM2: dict[str, Any] = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "rms_norm_eps": 1e-5,
}
TOY = SMOLLM2 | {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}
# A prime, so that no two rows of a weight are equal.
POOL = 1_000_003


class Weights:
    """Large tensors repeat one pool of random numbers, which is many times quicker than drawing them all."""

    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)
        self.pool = self.generator.normal(0, 0.02, POOL).astype(np.float16)

    def draw(self, *shape: int) -> np.ndarray:
        return np.resize(np.roll(self.pool, self.generator.integers(POOL)), math.prod(shape)).reshape(shape)


def llama(config: dict[str, Any], in_four_bits: bool) -> onnx.ModelProto:
    """With the operators that ONNX Runtime's model builder writes."""
    source = Weights()
    width, inner = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    weights = {
        "model.embed_tokens.weight": source.draw(config["vocab_size"], width),
        "model.norm.weight": 1 + source.draw(width),
    }
    shapes = {"self_attn.q": (width, width), "self_attn.k": (shared, width), "self_attn.v": (shared, width)}
    shapes |= {
        "self_attn.o": (width, width),
        "mlp.gate": (inner, width),
        "mlp.up": (inner, width),
        "mlp.down": (width, inner),
    }
    for at in (f"model.layers.{layer}" for layer in range(config["num_hidden_layers"])):
        weights |= {f"{at}.{name}_proj.weight": source.draw(*shape) for name, shape in shapes.items()}
        weights |= {f"{at}.{name}_layernorm.weight": 1 + source.draw(width) for name in ("input", "post_attention")}
    return generate.export(config, weights, in_four_bits)


def llama_feed(session: Any, past: int, room: int) -> zoo.Feed:
    """One token after `past`, with caches of `room` positions."""
    source = Weights()
    caches = {
        cache.name: 50 * source.draw(1, cache.shape[1], room, cache.shape[3]) for cache in session.get_inputs()[2:]
    }
    return {"input_ids": np.array([[7]]), "attention_mask": np.ones((1, past + 1), np.int64)} | caches


def qwen(in_four_bits: bool) -> onnx.ModelProto:
    """PyTorch's export of Qwen2.5-0.5B. In four bits it has MatMulNBits, as ONNX Runtime's quantiser would leave it."""
    model = onnx.load_from_string(lzma.decompress((ROOT / "tests/data/graphs/qwen_prefill.onnx.xz").read_bytes()))
    source, graph = Weights(), model.graph
    products = {node.input[1]: node for node in graph.node if node.op_type == "MatMul"}
    packed = []
    for tensor in recipes.tensors(graph):
        if not tensor.doc_string:
            continue
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)  # The exporter has widened some weights.
        if in_four_bits and (node := products.get(tensor.name)):
            depth, columns = tensor.dims
            shape = columns, depth // generate.BLOCK
            codes = source.generator.integers(0, 256, (*shape, generate.BLOCK // 2), np.uint8)
            tensor.CopyFrom(numpy_helper.from_array(codes, tensor.name))
            packed.append(numpy_helper.from_array((source.draw(*shape) / 4).astype(dtype), f"{tensor.name}.scales"))
            attributes: dict[str, Any] = {"K": depth, "N": columns, "bits": 4, "block_size": generate.BLOCK}
            inputs = [*node.input, packed[-1].name]
            node.CopyFrom(
                helper.make_node(
                    "MatMulNBits", inputs, list(node.output), node.name, domain=generate.CONTRIB, **attributes
                )
            )
        else:
            values = source.draw(*tensor.dims)
            tensor.raw_data = (values + 1 if "norm" in tensor.name else values).astype(dtype).tobytes()
    graph.initializer.extend(packed)
    model.opset_import.append(helper.make_opsetid(generate.CONTRIB, 1))
    return model


def qwen_feed(past: int) -> zoo.Feed:
    source = Weights()
    caches = {f"past{i}": 50 * source.draw(1, 2, past, 64) for i in range(48)}
    return {
        "input_ids": np.array([[7]]),
        "attention_mask": np.ones((1, past + 1), np.int64),
        "position_ids": np.array([[past]]),
    } | caches

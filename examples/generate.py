"""Answers a prompt with SmolLM2 in 4 bits, and prints the tokens a second.

The weights are HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0). They are quantised here, and written into an ONNX
graph with the operators of ONNX Runtime's model builder, which spares the download of PyTorch.
"""

import argparse
import json
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import steppe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."
PROVIDERS = {"auto": None, "cuda": ["CUDAExecutionProvider"], "cpu": ["CPUExecutionProvider"]}
BLOCK = 32
CONTRIB = "com.microsoft"


def quantise(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """MatMulNBits' codes and scales for a weight [outputs, inputs]. A block's largest element becomes -8."""
    blocks = weight.astype(np.float32).reshape(len(weight), -1, BLOCK)
    peaks = np.take_along_axis(blocks, abs(blocks).argmax(-1, keepdims=True), -1)
    scales = (peaks / -8).astype(np.float16)
    codes = np.clip(np.rint(blocks / np.where(scales == 0, 1, scales)) + 8, 0, 15).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales[..., 0]


def export(config: Mapping[str, Any], weights: Mapping[str, np.ndarray], in_four_bits: bool = True) -> onnx.ModelProto:
    """A Llama in float16 whose embeddings are tied, from weights under the names of Transformers."""
    heads, shared_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head_size = config["hidden_size"] // heads
    nodes: list[onnx.NodeProto] = []
    tensors: list[onnx.TensorProto] = []

    def constant(name: str, array: np.ndarray) -> str:
        tensors.append(
            numpy_helper.from_array(array.astype(np.float16) if array.dtype.kind not in "iu" else array, name)
        )
        return name

    def add(op: str, name: str, *inputs: str, also: Sequence[str] = (), domain: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name, *also], name, domain=domain, **attributes))
        return name

    def project(name: str, x: str, *parts: str) -> str:
        weight = np.concatenate([weights[f"{part}.weight"] for part in parts or [name]])
        if not in_four_bits:
            return add("MatMul", name, x, constant(f"{name}.weight", weight.T))
        codes, scales = quantise(weight)
        packed = constant(f"{name}.codes", codes), constant(f"{name}.scales", scales)
        return add(
            "MatMulNBits", name, x, *packed, domain=CONTRIB, N=len(weight), K=weight.shape[1], bits=4, block_size=BLOCK
        )

    def normalise(name: str, x: str) -> str:
        gains = constant(f"{name}.weight", weights[f"{name}.weight"])
        return add("SimplifiedLayerNormalization", name, x, gains, epsilon=config["rms_norm_eps"])

    rates = float(config["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    rotation = constant("cosines", np.cos(angles)), constant("sines", np.sin(angles))
    one = constant("one", np.array([1]))
    lasts = add("Sub", "lasts", add("ReduceSum", "lengths", "attention_mask", one, keepdims=0), one)
    total = add("Shape", "total", "attention_mask", start=1)
    lengths = [add("Cast", f"{name}.int32", name, to=TensorProto.INT32) for name in (lasts, total)]
    x = add("Gather", "embeddings", constant("table", weights["model.embed_tokens.weight"]), "input_ids")
    caches = []
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        own = [f"{layer}.key", f"{layer}.value"]
        caches += own
        parts = (f"{at}.self_attn.{part}_proj" for part in "qkv")
        qkv = project(f"{at}.qkv", normalise(f"{at}.input_layernorm", x), *parts)
        inputs = qkv, "", "", *(f"past_key_values.{cache}" for cache in own), *lengths, *rotation
        attended = add(
            "GroupQueryAttention",
            f"{at}.attention",
            *inputs,
            also=[f"present.{cache}" for cache in own],
            domain=CONTRIB,
            num_heads=heads,
            kv_num_heads=shared_heads,
            do_rotary=1,
        )
        x = add("Add", f"{at}.attended", x, project(f"{at}.self_attn.o_proj", attended))
        normal = normalise(f"{at}.post_attention_layernorm", x)
        gate, up = project(f"{at}.mlp.gate_proj", normal), project(f"{at}.mlp.up_proj", normal)
        gated = add("Mul", f"{at}.gated", add("Mul", f"{at}.silu", gate, add("Sigmoid", f"{at}.sigmoid", gate)), up)
        x = add("Add", f"{at}.output", x, project(f"{at}.mlp.down_proj", gated))
    project("logits", normalise("model.norm", x), "model.embed_tokens")

    def declare_caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch", shared_heads, length, head_size]
        return [helper.make_tensor_value_info(f"{prefix}.{cache}", TensorProto.FLOAT16, shape) for cache in caches]

    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "new"])
    mask = helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT16, ["batch", "new", config["vocab_size"]])
    graph = helper.make_graph(
        nodes,
        "llama",
        [tokens, mask, *declare_caches("past_key_values", "past")],
        [logits, *declare_caches("present", "present")],
        tensors,
    )
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)], ir_version=10
    )


def greedy_tokens(session: Any, device: str, prompt: Sequence[int], count: int, engine: Any = steppe) -> Iterator[int]:
    """`engine` is the session's module, which may as well be onnxruntime."""
    # Each cache has room for the whole text, and is bound as both the past and the present.
    binding = session.io_binding()
    binding.bind_output("logits")
    caches = []
    for past in session.get_inputs():
        if past.name.startswith("past_key_values"):
            dtype = np.float16 if past.type == "tensor(float16)" else np.float32
            zeros = np.zeros((1, past.shape[1], len(prompt) + count, past.shape[3]), dtype)
            caches.append(engine.OrtValue.ortvalue_from_numpy(zeros, device, 0))
            binding.bind_ortvalue_input(past.name, caches[-1])
            binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), caches[-1])
    tokens = np.array([prompt], np.int64)
    for total in range(len(prompt), len(prompt) + count):
        binding.bind_cpu_input("input_ids", tokens)
        binding.bind_cpu_input("attention_mask", np.ones((1, total), np.int64))
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        tokens = np.array([[place_of_greatest(binding.get_outputs()[0].numpy()[0, -1])]], np.int64)
        yield int(tokens[0, 0])


def place_of_greatest(logits: np.ndarray) -> int:
    """NumPy compares halves slowly. Those that are positive are in the order of their bits."""
    if logits.dtype == np.float16 and logits[place := int(logits.view(np.int16).argmax())] > 0:
        return place
    return int(logits.argmax())


def trained_model() -> bytes:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    return export(config, load_file(hf_hub_download(MODEL, "model.safetensors"))).SerializeToString()


def generate(args: argparse.Namespace) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prompt = tokenizer.encode(f"<|im_start|>user\n{args.prompt}<|im_end|>\n<|im_start|>assistant\n").ids
    warnings.filterwarnings("ignore", "Steppe runs this model on the CPU")  # That is printed below.
    session = steppe.InferenceSession(args.model or trained_model(), providers=PROVIDERS[args.device])

    tokens, stamps = [], [time.perf_counter()]
    for token in greedy_tokens(session, session.device.partition(":")[0], prompt, args.tokens):
        tokens.append(token)
        stamps.append(time.perf_counter())
        if token == tokenizer.token_to_id("<|im_end|>"):
            break
    print(tokenizer.decode(tokens))
    print(f"Device: {session.device} ({session.device_reason})")
    print(f"Prompt: {len(prompt)} tokens in {(stamps[1] - stamps[0]) * 1e3:.1f} ms")
    if len(tokens) > 1:
        print(f"Answer: {len(tokens)} tokens, at {(len(tokens) - 1) / (stamps[-1] - stamps[1]):.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--device", choices=PROVIDERS, default="auto")
    parser.add_argument("--model", type=Path, metavar="FILE", help="a SmolLM2 that the model builder has written")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        generate(args)
    except (OSError, steppe.SteppeError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()

"""The one command of the benchmarks: python -m bench SUITE."""

import argparse
import importlib
import sys

from bench.race.suites import SUITES

# For each suite, its module and what it does. The module has `main(name, arguments)`, and is imported only if chosen.
GROUPS = {
    "Beside the peers": {
        **{name: ("race.command", suite.about) for name, suite in SUITES.items()},
        "attention": ("measures.attention", "Attention alone, beside cuDNN and FlashAttention-2"),
        "products": ("measures.products", "Products alone, beside cuBLAS"),
        "decoding": ("decoding.command", "Decoders in float16 and in 4 bits, a token at a time"),
        "portable_attention": ("measures.attention", "That attention by mma.sync"),
        "portable_products": ("measures.products", "Those products by mma.sync, beside Triton's mma.sync"),
        "optimised": ("measures.optimised", "A BERT that ONNX Runtime's optimiser wrote, beside the plain file"),
        "hunt": ("hunt.command", "Random programs at production sizes: wrong answers and performance cliffs"),
    },
    "Steppe alone": {
        "load": ("measures.load_time", "Load time with an empty and a warm kernel cache, and GPU memory"),
        "compile": ("measures.compile_time", "The processor time that filling a kernel cache takes, with no GPU"),
        "quantized": ("quantized.command", "Models in int8 and fp8, beside their float files"),
        "branches": ("measures.branches", "An If beside its branches alone"),
        "threads": ("measures.threads", "Throughput, bits and memory with eight threads on one session"),
        "serving": (
            "measures.serving",
            "Runs on the caller's streams and in its graphs, and the plugin with bound tensors",
        ),
        "triton_server": ("measures.triton_server", "Triton Inference Server's throughput, beside Steppe's own"),
        "soak": ("measures.soak", "Memory and bits over 2,000 random shapes"),
        "tiles": ("measures.tiles", "The rate of every mma.sync tile, on large products, convolutions and attention"),
        "calibration": ("measures.calibration", "The time lost to the choice of tiles, before and after calibrating"),
        "overhead": ("measures.call_overhead", "What a call from Python adds to the C++ time"),
    },
    "Checks": {
        "check": ("checks.answers", "The answers on any folder of models"),
        "random_shapes": ("checks.random_shapes", "The answers of OCR and BERT on random input shapes"),
        "node_tests": ("checks.node_tests", "ONNX's node tests"),
        "ort_plugin": ("checks.ort_plugin", "The workloads through the plugin for ONNX Runtime"),
        "profiler": ("checks.profiler", "The profiler's overhead, and the time that it leaves unexplained"),
        "written_shapes": ("checks.written_shapes", "That `steppe shapes` agrees with ONNX Runtime's runs"),
        "compare_builds": ("compare_builds", "What got slower between two builds"),
    },
    "Tools": {
        "write": ("models", "Write a set of models, with inputs and expected outputs"),
        "report": ("report.command", "Keep results in the tree, and generate the documents' figures from them"),
        "pack_ort": ("pack_ort", "Pack onnxruntime-gpu small, for a Hopper machine with no network"),
    },
}
MODULES = {name: f"bench.{module}" for group in GROUPS.values() for name, (module, _) in group.items()}


def listing() -> str:
    lines = ["Steppe's benchmarks and accuracy checks. Each suite has a --help."]
    for title, group in GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:20}{about}" for name, (_, about) in group.items())]
    return "\n".join(lines)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench", "%(prog)s SUITE [OPTION...]", listing(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=MODULES, metavar="SUITE")
    name = parser.parse_args(arguments[:1]).suite
    return importlib.import_module(MODULES[name]).main(name, arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

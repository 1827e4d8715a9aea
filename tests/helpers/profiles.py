"""Makes profiles in the formats of ONNX Runtime and trtexec, with times that a test chooses."""

import json
import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    us: float
    provider: str = "CPU"
    inputs: tuple = ((1, 8, 32, 32),)
    output: tuple = (1, 8, 32, 32)
    size: int = 32768
    children: tuple = ()


def on_gpu(nodes):
    return [replace(node, provider="CUDA") for node in nodes]


def scaled(nodes, factor, only=lambda node: True):
    return [replace(node, us=node.us * factor) if only(node) else node for node in nodes]


def repeat(nodes, runs=8, noise=0.02, seed=0):
    """A slow first run, then `runs` with noise."""
    generator = random.Random(seed)
    noisy = [[replace(n, us=n.us * (1 + abs(generator.gauss(0, noise)))) for n in nodes] for _ in range(runs)]
    return [scaled(nodes, 20), *noisy]


def ort_text(runs, before=5, after=5):
    """Spaced and ordered as ONNX Runtime writes it, with the names left unescaped."""
    lines = []

    def event(category, name, start, end, arguments=""):
        lines.append(
            f'{{"cat" : "{category}","pid" :1,"tid" :1,"dur" :{end - start},"ts" :{start},"ph" : "X",'
            f'"name" :"{name}","args" : {{{arguments}}}}}'
        )

    def execute(nodes, start):
        now = start
        for index, node in enumerate(nodes):
            begin = now + 1
            now = (execute(node.children, begin) if node.children else begin) + round(node.us)
            inputs = json.dumps([{"float": shape} for shape in node.inputs])
            event("Node", f"{node.name}_fence_before", begin, begin, f'"op_name" : "{node.op}"')
            arguments = (
                f'"op_name" : "{node.op}","provider" : "{node.provider}ExecutionProvider","node_index" : "{index}",'
                f'"output_size" : "{node.size}","input_type_shape" : {inputs},'
                f'"output_type_shape" : [{{"float":{list(node.output)}}}]'
            )
            event("Node", f"{node.name}_kernel_time", begin, now, arguments)
        event("Session", "SequentialExecutor::Execute", start, now)
        return now

    event("Session", "session_initialization", 0, 90)
    start = 100
    for nodes in runs:
        end = execute(nodes, start + before) + after
        event("Session", "model_run", start, end)
        start = end + 50
    return "[\n" + ",\n".join(lines) + "\n]\n"


def trtexec_layers(times_ms):
    rows = [f', {{ "name" : "{name}", "timeMs" : {ms * 9}, "averageMs" : {ms} }}' for name, ms in times_ms.items()]
    return '[\n  { "count" : 9 }\n' + "\n".join(rows) + "\n]\n"


def network(blocks=12):
    """Convolutions of falling cost, each with three cheaper nodes."""
    nodes = []
    for i in range(blocks):
        shape = (1, 8 + i, 32, 32)
        for op, us in [("Conv", 4000 / (1 + i / 4)), ("Relu", 150), ("MaxPool", 300), ("Resize", 250)]:
            nodes.append(Node(f"/block{i}/{op}", op, us, inputs=(shape,), output=shape))
    return nodes

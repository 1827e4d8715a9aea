"""Writes a quantised model's folder: the file, its float file under float/, and cases of one and two samples.

A case has ONNX Runtime's CPU answers on the quantised file as output_N.pb, and on the float file as float_N.pb.
"""

import logging
import shutil
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import onnx

from bench import zoo
from bench.quantized import float8
from bench.workloads import recipes

SAMPLES = 2
INPUTS = {
    "resnet50_qdq": lambda: recipes.batch(1, SAMPLES),
    "resnet18_dynamic": lambda: recipes.batch(1, SAMPLES),
    "bert_base_qdq": lambda: recipes.tokens(1, SAMPLES, 384),
    "bert_base_dynamic": lambda: recipes.tokens(1, SAMPLES, 128),
}


def to_int8(source: Path, target: Path, form: str, calibration: zoo.Feed) -> None:
    """By ONNX Runtime's tools, in the form qdq, qoperator or dynamic. A transformer has only its products quantised."""
    tools = import_module("onnxruntime.quantization")
    signed, unsigned = tools.QuantType.QInt8, tools.QuantType.QUInt8
    has_convolutions = any(node.op_type == "Conv" for node in onnx.load(source).graph.node)
    if form == "dynamic":
        tools.quantize_dynamic(source, target, weight_type=unsigned if has_convolutions else signed)
        return
    feeds = iter([calibration])
    tools.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=tools.QuantFormat.QDQ if form == "qdq" else tools.QuantFormat.QOperator,
        per_channel=form == "qdq",
        activation_type=signed if form == "qdq" else unsigned,
        op_types_to_quantize=None if has_convolutions else ["MatMul"],
        extra_options={"MatMulConstBOnly": True},
    )


def write_float_model(name: str, folder: Path, toy: bool) -> zoo.Feed:
    """Returns the samples."""
    base = name.rpartition("_")[0]
    if name in INPUTS:
        model = recipes.load(base)
        folder.mkdir()
        onnx.save(model, folder / "model.onnx")
        return dict(zip((value.name for value in model.graph.input), INPUTS[name](), strict=True))
    exported = folder.with_name(base)
    import_module("bench.heavy.export").write(exported, toy)
    (case,) = zoo.cases(exported.rename(folder))
    feed = {key: array[[0, -1]] for key, array in zoo.inputs(case).items()}
    shutil.rmtree(case)
    return feed


def write(folder: Path, toy: bool = False) -> None:
    logging.disable(logging.WARNING)
    form = folder.name.rpartition("_")[2]
    source, target = folder / "float" / "model.onnx", folder / "model.onnx"
    feed = write_float_model(folder.name, source.parent, toy)
    if form == "fp8":
        model = onnx.load(source)
        float8.quantise(model, {key: array[-1:] for key, array in feed.items()})
        onnx.save(model, target)
    else:
        to_int8(source, target, form, feed)
    # A dynamic range depends on the whole batch.
    counts = (1, SAMPLES) if form == "dynamic" else (SAMPLES,)
    for stem, path in (("float", source), ("output", target)):
        reference = zoo.reference_session(path, optimize=form != "fp8")
        names = [output.name for output in reference.get_outputs()]
        for count in counts:
            samples = {key: array[:count] for key, array in feed.items()}
            zoo.write_tensors(folder / str(count), "input", samples)
            zoo.write_tensors(folder / str(count), stem, dict(zip(names, reference.run(names, samples), strict=True)))

"""Writes an architecture as an ordinary ONNX model, with its cases and ONNX Runtime's CPU answers."""

from pathlib import Path

import onnx

from bench import zoo
from bench.architectures.cases import SKELETONS, feeds
from bench.workloads import recipes


def write(folder: Path, originals: Path | None = None) -> None:
    """Writes the model that the folder is named after: from its skeleton, or from the exporter's own file."""
    name = folder.name
    model = onnx.load(originals / f"{name}.onnx") if originals else recipes.load(name, SKELETONS)
    zoo.write_model(folder, model.SerializeToString(), feeds(name, model))

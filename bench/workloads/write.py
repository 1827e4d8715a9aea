"""Writes a workload as an ordinary ONNX model, with its cases and ONNX Runtime's CPU answers."""

from pathlib import Path

from bench import zoo
from bench.workloads import recipes


def write(folder: Path) -> None:
    """Writes the workload that the folder is named after."""
    model = recipes.load(folder.name)
    names = [value.name for value in model.graph.input]
    feeds = {case: dict(zip(names, make(), strict=True)) for case, make in recipes.CASES[folder.name].items()}
    zoo.write_model(folder, model.SerializeToString(), feeds)

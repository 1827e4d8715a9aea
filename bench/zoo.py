"""Model folders in the ONNX model zoo's layout: NAME/model.onnx, NAME/CASE/input_N.pb and NAME/CASE/output_N.pb."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
from onnx import numpy_helper

if TYPE_CHECKING:
    import onnxruntime

Arrays = list[np.ndarray]
Feed = dict[str, np.ndarray]


def cores() -> int:
    return len(os.sched_getaffinity(0))


def models(root: Path) -> list[str]:
    return sorted(path.parent.name for path in root.glob("*/model.onnx"))


def cases(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/input_0.pb"))


def chosen_cases(root: Path, targets: list[str]) -> list[Path]:
    """The cases that targets of the form NAME or NAME/CASE stand for. With no target, every case under `root`."""
    chosen = []
    for target in targets or models(root):
        name, _, case = target.partition("/")
        if not (known := cases(root / name)):
            raise ValueError(f"{root / name} has no cases")
        if case and root / target not in known:
            raise ValueError(f"{name} has no case {case}, only {', '.join(path.name for path in known)}")
        chosen += [root / target] if case else known
    if not chosen:
        raise ValueError(f"there are no models under {root}")
    return list(dict.fromkeys(chosen))


def read_tensors(case: Path, stem: str) -> Feed:
    """The input_N.pb or output_N.pb files of one case, by tensor name and in order."""
    count = len(list(case.glob(f"{stem}_*.pb")))
    protos = (onnx.load_tensor(case / f"{stem}_{index}.pb") for index in range(count))
    return {proto.name: numpy_helper.to_array(proto) for proto in protos}


def inputs(case: Path) -> Feed:
    return read_tensors(case, "input")


def expected(case: Path) -> Arrays:
    return list(read_tensors(case, "output").values())


def write_tensors(case: Path, stem: str, tensors: Feed) -> None:
    case.mkdir(parents=True, exist_ok=True)
    for index, (name, array) in enumerate(tensors.items()):
        onnx.save_tensor(numpy_helper.from_array(array, name), case / f"{stem}_{index}.pb")


def reference_session(model: Path | bytes, threads: int = 4, optimize: bool = True) -> "onnxruntime.InferenceSession":
    """ONNX Runtime's CPU provider, whose answers are the expected ones. Its threads leave idle cores to others."""
    import onnxruntime  # Late, since a suite that runs Steppe alone does not need it.

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = min(threads, cores())
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_expected(case: Path, reference: "onnxruntime.InferenceSession") -> None:
    names = [output.name for output in reference.get_outputs()]
    write_tensors(case, "output", dict(zip(names, reference.run(names, inputs(case)), strict=True)))


def write_model(folder: Path, model: bytes, feeds: dict[str, Feed], optimize: bool = True) -> None:
    """Writes a model and a case for each feed, with the reference's answers."""
    reference = reference_session(model, optimize=optimize)
    for case, feed in feeds.items():
        write_tensors(folder / case, "input", feed)
        write_expected(folder / case, reference)
    (folder / "model.onnx").write_bytes(model)

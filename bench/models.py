"""Writes a set of models in the ONNX model zoo's layout, with inputs and expected outputs.

A model that the folder already has is left as it is. The other suites write the models that they need themselves.
"""

import argparse
import pkgutil
import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import heavy, unseen, zoo
from bench.harness import command_line
from bench.record import SCRATCH
from bench.worker import Worker, WorkerError

SECONDS_TO_WRITE = 600


@dataclass(frozen=True)
class ModelSet:
    """Code is named as "module:attribute", since each set needs libraries of its own."""

    table: str  # A collection of the models' names.
    writer: str  # The function that fills a model's folder.
    for_torch: str = ""  # The function that gives a case's PyTorch module and inputs.
    in_torch: Collection[str] = ()  # The models that it has.

    def names(self) -> list[str]:
        return list(pkgutil.resolve_name(self.table))


SETS = {
    "workloads": ModelSet(
        "bench.workloads.recipes:CASES",
        "bench.workloads.write:write",
        "bench.workloads.export:for_torch",
        ["resnet18", "resnet50", "resnet101", "unet_nchw", "ocr_rec", "bert_base"],
    ),
    "architectures": ModelSet("bench.architectures.cases:CASES", "bench.architectures.write:write"),
    "public": ModelSet("bench.public_models:MODELS", "bench.public_models:write"),
    "heavy": ModelSet("bench.heavy:NAMES", "bench.heavy.export:write", "bench.heavy.export:for_torch", heavy.NAMES),
    "heavy_toy": ModelSet("bench.heavy:NAMES", "bench.heavy.export:write_toy"),
    "unseen": ModelSet("bench.unseen:NAMES", "bench.heavy.export:write", "bench.heavy.export:for_torch", unseen.NAMES),
    "unseen_toy": ModelSet("bench.unseen:NAMES", "bench.heavy.export:write_toy"),
    "quantized": ModelSet("bench.quantized:NAMES", "bench.quantized.files:write"),
    "slow": ModelSet("bench.slow:NAMES", "bench.slow:write"),
}


def write_missing(models: ModelSet, root: Path, names: Collection[str], *arguments: object) -> list[str]:
    """Writes the models that `root` lacks, side by side, and returns those that failed. A folder appears whole."""

    def write(name: str) -> bool:
        with tempfile.TemporaryDirectory(prefix=".draft", dir=root) as drafts, Worker() as worker:
            draft = Path(drafts, name)
            draft.mkdir()
            try:
                worker.create(SECONDS_TO_WRITE, models.writer, draft, *arguments)
                draft.rename(root / name)
            except (WorkerError, OSError) as error:
                print(f"{root / name}: FAILED to write: {error}", file=sys.stderr, flush=True)
                return False
        return True

    missing = [name for name in names if not (root / name / "model.onnx").exists()]
    known = models.names()
    if unknown := [name for name in missing if name not in known]:
        raise ValueError(f"there is no model {', '.join(unknown)}. The models are {', '.join(known)}")
    root.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(zoo.cores()) as pool:
        return [name for name, written in zip(missing, pool.map(write, missing), strict=True) if not written]


def add_option(parser: argparse.ArgumentParser, model_set: str = "workloads") -> None:
    about = "the models' folder, where missing ones are written: %(default)s"
    parser.add_argument("--models", type=Path, default=SCRATCH / model_set, metavar="FOLDER", help=about)


def need_workloads(parser: argparse.ArgumentParser, root: Path, names: Collection[str]) -> None:
    """Writes those that are missing, or else ends the command."""
    try:
        if failed := write_missing(SETS["workloads"], root, names):
            parser.exit(1, f"could not write {', '.join(failed)}\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, the whole set")
    parser.add_argument(
        "--originals", type=Path, help="for the architectures: the exporters' files, with their weights"
    )
    options = parser.parse_intermixed_args(arguments)
    if options.originals and options.set != "architectures":
        parser.error("only the architectures take --originals")
    models, further = SETS[options.set], [options.originals] if options.originals else []
    try:
        return int(bool(write_missing(models, options.folder, options.names or models.names(), *further)))
    except (OSError, ValueError) as error:
        parser.error(str(error))

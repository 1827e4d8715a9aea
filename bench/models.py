"""The sets of models that the suites run on, and writing them in the model zoo's layout."""

import sys
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import heavy, slow, zoo
from bench.worker import Worker, WorkerError

SECONDS_TO_WRITE = 280


@dataclass(frozen=True)
class ModelSet:
    names: Collection[str]
    writer: str  # The function that fills a model's folder, as "module:function".
    for_torch: str = ""  # The function that gives a case's PyTorch module and inputs.
    in_torch: Collection[str] = ()  # The models that it has.


SETS = {
    "heavy": ModelSet(heavy.NAMES, "bench.heavy.export:write", "bench.heavy.export:for_torch", heavy.NAMES),
    "heavy_toy": ModelSet(heavy.NAMES, "bench.heavy.export:write_toy"),
    "slow": ModelSet(slow.NAMES, "bench.slow:write"),
}


def write_missing(models: ModelSet, root: Path, names: Collection[str]) -> list[str]:
    """Writes the models that `root` lacks, side by side, and returns those that failed. A folder appears whole."""

    def write(name: str) -> bool:
        with tempfile.TemporaryDirectory(prefix=".draft", dir=root) as drafts, Worker() as worker:
            draft = Path(drafts, name)
            draft.mkdir()
            try:
                worker.create(SECONDS_TO_WRITE, models.writer, draft)
                draft.rename(root / name)
            except (WorkerError, OSError) as error:
                print(f"{root / name}: FAILED to write: {error}", file=sys.stderr, flush=True)
                return False
        return True

    root.mkdir(parents=True, exist_ok=True)
    missing = [name for name in names if not (root / name / "model.onnx").exists()]
    with ThreadPoolExecutor(zoo.cores()) as pool:
        return [name for name, written in zip(missing, pool.map(write, missing), strict=True) if not written]

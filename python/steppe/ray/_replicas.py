"""How many copies of a model a cluster gets, and how each one loads."""

from __future__ import annotations

import os
from dataclasses import dataclass

import ray

from .. import _providers, errors
from .._model import ModelSource, NodeNames, node_names, open_model
from .._options import SessionOptions
from .._session import InferenceSession


@dataclass(frozen=True)
class Replica:
    """All that a worker needs to load the model, but for the model."""

    device: str
    precision: str
    keep_fp32: NodeNames | None
    cache_dir: str | os.PathLike[str] | None
    threads: int

    def __post_init__(self) -> None:
        if self.device not in ("cuda", "cpu"):
            raise errors.InvalidArgument(f"device is {self.device!r}, but must be 'cuda' or 'cpu'; Ray picks the GPU")
        if self.precision not in ("tf32", "fp32", "fp16", "bf16", "auto"):
            raise errors.InvalidArgument(
                f"the precision is {self.precision!r}, but must be tf32, fp32, fp16, bf16 or auto"
            )
        require_count("threads", self.threads)
        node_names(self.keep_fp32, "keep_fp32")

    def resources(self) -> dict[str, int]:
        return {"num_gpus": 1, "num_cpus": 0} if self.device == "cuda" else {"num_cpus": self.threads}

    def count(self, asked: int | None) -> int:
        if asked is not None:
            require_count("replicas", asked)
            return asked
        if self.device == "cpu":
            return 1
        if not ray.is_initialized():
            ray.init()
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if gpus == 0:
            raise errors.EPFail(
                "the Ray cluster has no GPU. Pass device='cpu' for the CPU back end, or replicas=N if it will add GPUs"
            )
        return gpus

    def load(self, model: ModelSource) -> InferenceSession:
        """Ray shows a worker only the GPU that it was given."""
        options = SessionOptions(intra_op_num_threads=self.threads, cache_dir=self.cache_dir)
        provider = _providers.CUDA if self.device == "cuda" else _providers.CPU
        return InferenceSession(model, options, [provider], precision=self.precision, keep_fp32=self.keep_fp32)


def require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise errors.InvalidArgument(f"{name} is {value!r}, but must be a whole number from 1")


def for_workers(model: ModelSource) -> ModelSource:
    """Fails here, rather than on each worker, if the model is unreadable. A path may exist only on the workers."""
    if not isinstance(model, (str, os.PathLike)):
        open_model(model)
    elif os.path.exists(model):
        open_model(model)
        return os.path.abspath(model)
    return model

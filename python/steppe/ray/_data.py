"""Batch inference with Ray Data."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Callable

import numpy as np
import ray

from .. import _native, errors
from .._arrays import Array
from .._model import ModelSource, NodeNames
from ._replicas import Replica, for_workers, require_count

if TYPE_CHECKING:
    from ray.data import Dataset

Batch = Mapping[str, Array]


def _stacked(name: str, column: Array) -> Array:
    """Ray holds a column as objects when its rows are lists, or arrays of several shapes."""
    if column.dtype != object:
        return column
    if len({np.shape(row) for row in column}) > 1:
        raise errors.InvalidArgument(
            f"the rows of column {_native.quote(name)} differ in shape; pad them in `prepare`, or pass batch_size=1"
        )
    return np.stack(list(column))


class Predictor:
    """It keeps nothing between batches, so Ray can give a dead worker's rows to another."""

    def __init__(self, model: Any, replica: Replica, prepare: Callable[[Batch], Batch] | None) -> None:
        self._session = replica.load(ray.get(model) if isinstance(model, ray.ObjectRef) else model)
        self._prepare = prepare
        self._inputs = {one.name for one in self._session.get_inputs() + self._session.get_overridable_initializers()}
        self._outputs = [one.name for one in self._session.get_outputs()]

    def __call__(self, batch: Batch) -> Batch:
        rows = len(next(iter(batch.values())))
        columns = dict(self._prepare(batch) if self._prepare else batch)
        feed = {name: _stacked(name, np.asarray(columns.pop(name))) for name in self._inputs & set(columns)}
        for name, output in zip(self._outputs, self._session.run(None, feed)):
            if output.shape[:1] != (rows,):
                raise errors.InvalidArgument(
                    f"output {_native.quote(name)} has shape {list(output.shape)}, but its first axis must be the "
                    f"batch's {rows} rows"
                )
            columns[name] = output
        return columns


def predict(
    dataset: Dataset,
    model: ModelSource,
    *,
    batch_size: int = 64,
    prepare: Callable[[Batch], Batch] | None = None,
    device: str = "cuda",
    replicas: int | None = None,
    precision: str = "tf32",
    keep_fp32: NodeNames | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    threads: int = 1,
) -> Dataset:
    """The dataset with a column for each output in place of those named after the model's inputs. It is lazy.

    `model` is bytes, which are sent to the workers, or a path that each of them can read. `prepare` rewrites a batch
    on the worker first. By default there is a replica for each GPU of the cluster.
    """
    from ray.data import ActorPoolStrategy

    require_count("batch_size", batch_size)
    replica = Replica(device, precision, keep_fp32, cache_dir, threads)
    source = for_workers(model)
    count = replica.count(replicas)
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(source if isinstance(source, (str, os.PathLike)) else ray.put(source), replica, prepare),
        batch_size=batch_size,
        batch_format="numpy",
        compute=ActorPoolStrategy(size=count),
        **replica.resources(),
    )

"""What `steppe shapes`, `extract`, `check`, `compile` and `profile` do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy.typing as npt

from . import _arrays, _native, errors
from ._model import Functions, ModelSource, NodeNames, input_shapes, node_args, node_names, open_model, with_functions
from ._reports import Profile
from ._special_values import SpecialValues

Feed = Mapping[str, npt.ArrayLike]


def _output_path(output: str | os.PathLike[str]) -> bytes:
    path = os.fsencode(output)
    if b"\0" in path:
        raise errors.NoSuchFile(f"cannot write {_native.quote(os.fsdecode(path))}: no path holds a null character")
    return path


def _tensors(model: _native.Model, feed: Feed) -> dict[str, _native.Tensor]:
    if not hasattr(feed, "items"):
        raise errors.InvalidArgument(
            f"a feed has type {type(feed).__name__}, but must be a dict from input names to arrays"
        )
    types = {name: dtype for name, dtype, _ in model.inputs() + model.optional_inputs()}
    return {
        name: _arrays.to_tensor(value, name, types.get(name))
        for name, value in SpecialValues(model).plain_feed(feed).items()
    }


def _feeds(model: _native.Model, feeds: Feed | Sequence[Feed]) -> list[dict[str, _native.Tensor]]:
    return [_tensors(model, feed) for feed in (feeds if isinstance(feeds, Sequence) else [feeds])]


def write_shapes(
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    functions: Functions | None = None,
) -> dict[str, Any]:
    """Writes the model to `output` with a type and shape on every tensor. `shapes` fixes those of some inputs.

    Returns the counts of `tensors` and `symbols`, and in `unshaped` the reason for each tensor that got no shape.
    """
    return _native.write_shapes(
        with_functions(open_model(model), functions), _output_path(output), input_shapes(shapes)
    )


def extract(
    model: ModelSource,
    nodes: NodeNames,
    output: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    functions: Functions | None = None,
) -> dict[str, Any]:
    """Writes the named nodes to `output` as a model with random weights. `shapes` are of the whole model's inputs.

    Returns the new model's `inputs` and `outputs`, and the counts of `nodes`, `weights_replaced` and `constants_kept`.
    """
    summary = _native.extract(
        with_functions(open_model(model), functions),
        node_names(nodes, "nodes"),
        _output_path(output),
        input_shapes(shapes),
    )
    return summary | {"inputs": node_args(summary["inputs"]), "outputs": node_args(summary["outputs"])}


def check(
    model: ModelSource,
    input_feed: Feed,
    *,
    device: str = "auto",
    precision: str = "tf32",
    keep_fp32: NodeNames | None = None,
    tolerance: float | None = None,
    functions: Functions | None = None,
) -> dict[str, Any]:
    """Runs the model on a GPU and on the CPU, and says whether it `agrees`.

    If not, `node` is the first where they part, and `keep_fp32` lists the nodes that were seen to mend it.
    """
    opened = with_functions(open_model(model), functions)
    feed = _tensors(opened, input_feed)
    return _native.check(opened, feed, device, precision, node_names(keep_fp32, "keep_fp32"), tolerance)


def compile_kernels(
    model: ModelSource,
    *,
    target: str | Sequence[str] = (),
    cache_dir: str | os.PathLike[str] = "",
    precision: str = "tf32",
    keep_fp32: NodeNames | None = None,
    examples: Feed | Sequence[Feed] = (),
    functions: Functions | None = None,
) -> dict[str, Any]:
    """Fills a kernel cache for a chip such as "sm_89", or several, so that loading compiles nothing. Needs no GPU.

    Returns the `cache_dir`, the counts `kernels_compiled` and `kernels_from_cache`, and the `guards`: values of a call
    that the kernels depend on. If there are any, `examples` should hold a feed for each value that calls will have.
    """
    opened = with_functions(open_model(model), functions)
    targets = target.split(",") if isinstance(target, str) else list(target)
    kept = node_names(keep_fp32, "keep_fp32")
    return _native.compile_kernels(opened, targets, precision, _output_path(cache_dir), kept, _feeds(opened, examples))


def profile(
    model: ModelSource,
    input_feed: Feed | Sequence[Feed],
    *,
    device: str = "auto",
    precision: str = "tf32",
    keep_fp32: NodeNames | None = None,
    threads: int = 0,
    runs: int | None = None,
    without_copies: bool = False,
    functions: Functions | None = None,
) -> Profile:
    """Loads the model, warms it up and records `runs` steady calls on the feed, or on each of several.

    By default it records as many as fit in a second, from 5 to 50. With `without_copies`, the inputs and outputs stay
    on the GPU.
    """
    opened = with_functions(open_model(model), functions)
    feeds = _feeds(opened, input_feed)
    kept = node_names(keep_fp32, "keep_fp32")
    return Profile(_native.profile(opened, feeds, device, precision, kept, threads, runs or 0, bool(without_copies)))

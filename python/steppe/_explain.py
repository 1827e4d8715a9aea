"""The plan that a session would run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ._model import Functions, ModelSource, NodeNames, input_shapes, node_names, open_model, with_functions


def explain(
    model: ModelSource,
    *,
    target: str | None = None,
    precision: str = "tf32",
    keep_fp32: NodeNames | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    compile: bool = False,
    functions: Functions | None = None,
) -> dict[str, Any]:
    """What `steppe explain --json` prints: the kernels, the readbacks and the memory. Needs no GPU.

    `target` is "cpu" or a chip such as "sm_90"; by default the first usable GPU's, or else sm_90. `shapes` gives the
    inputs' shapes at which to state the memory. `compile` also compiles every kernel with NVRTC.
    """
    extents, kept = input_shapes(shapes), node_names(keep_fp32, "keep_fp32")
    opened = with_functions(open_model(model), functions)
    plan: dict[str, Any] = json.loads(opened.explain(target or "", precision, extents, bool(compile), kept))
    return plan

"""Counts ONNX's node tests that pass through `steppe.backend`.

It takes the cases whose inputs and outputs are plain numeric tensors, random operators aside, and compares as ONNX's
own runner does, at each case's own tolerance. It fails if under 98% pass.
"""

import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.runner import Runner

from bench.harness import command_line
from steppe import backend, errors

TARGET = 0.98
PLAIN_TYPES = {
    getattr(TensorProto, name)
    for name in [
        "BOOL",
        "INT8",
        "UINT8",
        "INT16",
        "UINT16",
        "INT32",
        "UINT32",
        "INT64",
        "UINT64",
        "FLOAT16",
        "BFLOAT16",
        "FLOAT",
        "DOUBLE",
    ]
}
# The 8-bit floats, and the types of 4 and 2 bits.
NARROW_TYPES = set(range(TensorProto.FLOAT8E4M3FN, 27))
RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")


def is_counted(case: TestCase) -> bool:
    assert case.model is not None
    values = [*case.model.graph.input, *case.model.graph.output]
    return all(value.type.tensor_type.elem_type in PLAIN_TYPES for value in values) and not RANDOM.fullmatch(case.name)


def arrays(values: Any) -> list[Any]:
    """A sequence stays a list, and an empty optional None."""

    def converted(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return arrays(value) if isinstance(value, list) else None if value is None else np.asarray(value)

    return [converted(value) for value in values]


def judge(case: TestCase, device: str) -> tuple[str, str]:
    """One of "passed", "refused", "failed" and "differs", with the reason."""
    assert case.model is not None and case.data_sets
    try:
        loaded = backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            Runner.assert_similar_outputs(arrays(outputs), loaded.run(arrays(inputs)), case.rtol, case.atol)
    except errors.NotImplemented as error:
        return "refused", str(error)
    except errors.SteppeError as error:
        return "failed", str(error)
    except AssertionError as error:
        return "differs", str(error)
    return "passed", ""


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--device", default="CPU", help="CPU, CUDA or CUDA:N")
    parser.add_argument("--match", default="", help="a regular expression that the cases' names must hold")
    parser.add_argument("--jobs", type=int, default=1, help="cases at a time; more hide a GPU's compilations")
    options = parser.parse_intermixed_args(arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases(None) if is_counted(case) and re.search(options.match, case.name)]
    if not cases:
        parser.error(f"no case matches {options.match!r}")
    counts: Counter[str] = Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, (verdict, reason) in zip(cases, pool.map(lambda c: judge(c, options.device), cases), strict=True):
            counts[verdict] += 1
            if reason:
                print(f"{verdict} {case.name}: {' '.join(reason.split())[:240]}", flush=True)
    share = counts["passed"] / len(cases)
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"onnx {onnx.__version__} on {options.device}: {share:.2%} of {len(cases)} cases ({tally})")
    return 0 if share >= TARGET else 1

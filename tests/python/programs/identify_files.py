"""Prints, as JSON, the types that magika gives to some files."""

import json
from pathlib import Path

from magika import Magika

root = Path(__file__).resolve().parents[3]
results = Magika().identify_paths(
    [root / name for name in ("tests/helpers/support.py", "dev", "src/cuda/runtime/stream.cpp")]
)
print(json.dumps({"labels": [one.output.label for one in results], "scores": [one.score for one in results]}))

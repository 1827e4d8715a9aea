"""What a seed's entries say about Steppe."""

import math
from collections import Counter
from collections.abc import Collection

from bench.record import Row

TOLERANCE = 1e-2
# A cliff is a time over CLIFF_RATIO times the faster peer's, plus CLIFF_MILLISECONDS.
CLIFF_RATIO, CLIFF_MILLISECONDS = 1.25, 0.01


def allowed(row: Row) -> float:
    """The tolerance, or three times ONNX Runtime's error if that is more. An error over 0.1 excuses nothing."""
    theirs = row.get("ort", {}).get("off", 0)
    return max(TOLERANCE, 3 * theirs) if theirs < 0.1 else TOLERANCE


def faster_peer(row: Row) -> float | None:
    """Its milliseconds, if Steppe has a time too."""
    times = [entry["device"] for engine, entry in row.items() if engine != "steppe" and "device" in entry]
    return min(times) if times and "device" in row.get("steppe", {}) else None


def verdict(row: Row) -> str:
    """Only a program that never reached Steppe is "skipped"."""
    if "steppe" not in row or "skipped" in row["steppe"]:
        return "skipped"
    ours, peer = row["steppe"], faster_peer(row)
    if "error" in ours:
        return "FAILED"
    if not ours["off"] <= allowed(row):
        return "WRONG"
    return "CLIFF" if peer and ours["device"] > CLIFF_RATIO * peer + CLIFF_MILLISECONDS else "fine"


def gain(row: Row) -> float | None:
    """How many times as fast as the faster peer Steppe is, if it is right."""
    peer = faster_peer(row)
    return peer / row["steppe"]["device"] if peer and verdict(row) in ("fine", "CLIFF") else None


def mean_gain(rows: Collection[Row]) -> float | None:
    logarithms = [math.log(value) for row in rows if (value := gain(row))]
    return math.exp(sum(logarithms) / len(logarithms)) if logarithms else None


def tally(rows: Collection[Row]) -> Counter[str]:
    return Counter(map(verdict, rows))

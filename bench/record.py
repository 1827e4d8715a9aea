"""Results as JSON, one file for each suite. Every figure names the run that measured it.

{"suite": "heavy",
 "runs": {"RUN": {"card": "NVIDIA H200", "commit": "38ed7c0", "versions": {"ort": "1.32"}, ...}},
 "rows": {"vit_base/64x3x224x224 tf32": {"steppe": {"run": "RUN", "device": 5.06, "off": 0.00118}, ...}}}
"""

import argparse
import json
import math
import re
import subprocess
import tempfile
import threading
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from bench import driver, zoo

ROOT = Path(__file__).resolve().parents[1]
SCRATCH = Path(tempfile.gettempdir(), "steppe-bench")
TIMES = "device", "host", "new", "again"  # The keys of an entry that hold milliseconds.
RECORDED_OPTIONS = {"ort_settings", "milliseconds", "calls", "rounds", "warm"}  # Those that change a figure.

Entry = dict[str, Any]  # One engine's figures on one case. "error" says why there are none.
Row = dict[str, Entry]  # By engine.


def write_whole(path: Path, content: bytes) -> None:
    """Writes by renaming, so that a killed process leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    draft.replace(path)


@dataclass
class Results:
    suite: str
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            results = cls(**json.loads(path.read_bytes()))
            for label, row in results.rows.items():
                for entry in row.values():
                    if not {"card", "commit", "versions"} <= results.runs.get(entry.get("run", ""), {}).keys():
                        raise ValueError(f"{label!r} names no run with a card, a commit and versions")
                    if not all(0 < entry[key] < math.inf for key in TIMES if key in entry):
                        raise ValueError(f"{label!r} has a time that is not a positive number")
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a results file: {error}") from None
        return results

    @classmethod
    def read_or_start(cls, folder: Path, suite: str) -> "Results":
        path = folder / f"{suite}.json"
        return cls.read(path) if path.exists() else cls(suite)

    def add(self, label: str, engine: str, entry: Entry) -> None:
        """Replaces one engine's entry. The other engines' entries stay, unless they are from another card."""
        card = self.runs[entry["run"]]["card"]
        row = {name: old for name, old in self.rows.get(label, {}).items() if self.runs[old["run"]]["card"] == card}
        self.rows[label] = row | {engine: entry}

    def merge(self, newer: "Results") -> None:
        self.runs |= newer.runs
        for label, row in newer.rows.items():
            for engine, entry in row.items():
                self.add(label, engine, entry)

    def write(self, folder: Path) -> None:
        """A run or a row takes one line, so that a diff shows which changed."""
        used = {entry["run"] for row in self.rows.values() for entry in row.values()}
        runs = {name: run for name, run in self.runs.items() if name in used}
        parts = [f'"suite": {json.dumps(self.suite)}']
        for part, items in (("runs", runs.items()), ("rows", self.rows.items())):
            lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
            parts.append(f'"{part}": {{\n' + ",\n".join(lines) + "\n}")
        write_whole(folder / f"{self.suite}.json", ("{\n" + ",\n".join(parts) + "\n}\n").encode())


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=SCRATCH / "results", help="the results' folder: %(default)s")
    parser.add_argument("--commit", help="the commit that Steppe was built from; by default the checkout's")


def checkout_commit() -> str:
    """Empty in a copy of the tree that has no history."""
    if not (ROOT / ".git").exists():
        return ""
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(command, text=True).strip()


def processor() -> str:
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return ", ".join([*names[:1], f"{zoo.cores()} cores"])


class Recorder:
    """Adds one run's entries to its suite's file, and rewrites the file after each."""

    def __init__(self, suite: str, device: str, options: argparse.Namespace) -> None:
        self.folder: Path = options.out
        self.results = Results.read_or_start(self.folder, suite)
        self.name = uuid.uuid4().hex[:8]
        self.lock = threading.Lock()
        self.results.runs[self.name] = {
            "card": driver.card() if device == "cuda" else "CPU",
            "cpu": processor(),
            "commit": options.commit or checkout_commit(),
            "date": date.today().isoformat(),
            "versions": {"cuda": driver.cuda_version()} if device == "cuda" else {},
            "options": {key: value for key, value in vars(options).items() if key in RECORDED_OPTIONS},
        }

    def add_row(self, label: str, row: Row) -> None:
        """An entry's "version", if it has one, moves to the run."""
        with self.lock:
            for engine, entry in row.items():
                entry = {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in entry.items()}
                if version := entry.pop("version", None):
                    self.results.runs[self.name]["versions"][engine] = version
                self.results.add(label, engine, entry | {"run": self.name})
            self.results.write(self.folder)

    def add_measure(self, label: str, figures: Mapping[str, object]) -> None:
        """Prints and records figures of Steppe alone, whose keys are a table's headings."""
        shown = (f"{key}: {x:.4g}" if isinstance(x, float) else f"{key}: {x}" for key, x in figures.items())
        print(f"{label}:  {';  '.join(shown)}", flush=True)
        self.add_row(label, {"steppe": dict(figures)})


def start(
    parser: argparse.ArgumentParser, suite: str, device: str, options: argparse.Namespace, usual_device: str = "cuda"
) -> Recorder:
    """A recorder, or else the end of the command. A run on an unusual device gets a file of its own."""
    try:
        return Recorder(suite if device == usual_device else f"{suite}_{device}", device, options)
    except (OSError, ValueError) as error:
        parser.error(f"cannot start a run on {device}: {error}")

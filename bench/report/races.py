"""The table and the headline of a race."""

from dataclasses import dataclass

from bench import agree
from bench.record import Entry, Results, Row
from bench.report.provenance import NAMES, runs_of
from bench.report.text import figure, listed, percent, plain, stressed_if_slower, table, times
from bench.slow.pattern import CASE
from bench.workloads import GFLOP

# Dense TFLOP/s by NVIDIA's data sheets, which print twice these, for sparse weights.
HOPPER_SXM = {"tf32": 495.0, "fp16": 989.0, "fp32": 67.0}
PEAKS = {"NVIDIA H200": HOPPER_SXM, "NVIDIA H100 80GB HBM3": HOPPER_SXM}
# The figures of a series that get a line each, and what each adds to the case's name.
SERIES_FIGURES = {"new": ", first sight", "again": ", seen before"}


def fault(entry: Entry) -> str:
    return "failed" if "error" in entry else "wrong" if entry.get("wrong") else ""


@dataclass
class Line:
    """One of a row's times, in every engine."""

    case: str
    precision: str
    row: Row
    key: str

    @property
    def ours(self) -> Entry:
        return self.row.get("steppe", {})

    def time(self, engine: str, key: str = "") -> float | None:
        """The time of a wrong answer does not count."""
        entry = self.row.get(engine, {})
        return None if fault(entry) else entry.get(key or self.key)

    def peer_times(self, key: str = "") -> dict[str, float]:
        return {engine: time for engine in self.row if engine != "steppe" and (time := self.time(engine, key))}

    def gain(self, key: str = "") -> float | None:
        """How many times as fast as the faster peer Steppe is."""
        ours, peers = self.time("steppe", key), self.peer_times(key)
        return min(peers.values()) / ours if ours and peers else None

    def cell(self, engine: str) -> str:
        if word := fault(self.row.get(engine, {})):
            return f"**{word}**" if engine == "steppe" else word
        return figure(time) if (time := self.time(engine)) else ""


def lines_of(results: Results) -> list[Line]:
    lines = []
    for label, row in sorted(results.rows.items()):
        case, _, precision = label.rpartition(" ")
        if case.endswith("/series"):
            name = case.removesuffix("/series")
            lines += [Line(name + words, precision, row, key) for key, words in SERIES_FIGURES.items()]
        else:
            lines.append(Line(case.removesuffix(f"/{CASE}"), precision, row, "device"))
    return lines


def share_of_peak(results: Results, line: Line) -> float | None:
    name, _, case = line.case.partition("/")
    gflop, time = GFLOP.get(name, {}).get(case), line.time("steppe")
    if not gflop or not time:
        return None
    peak = PEAKS.get(results.runs[line.ours["run"]]["card"], {}).get(line.precision)
    return gflop / time / peak if peak else None  # GFLOP/ms is TFLOP/s.


def error_cell(entry: Entry) -> str:
    if "off" not in entry:
        return "not checked" if entry and "error" not in entry else ""
    return "NaN or wrong shape" if entry["off"] >= agree.WRONG else f"{entry['off']:.2g}"


def race_table(results: Results) -> str:
    lines = lines_of(results)
    several_precisions = len({line.precision for line in lines}) > 1
    rows = [
        {
            "Case": plain(line.case),
            "Precision": line.precision if several_precisions or line.precision != "tf32" else "",
            **{f"{NAMES[engine]}, ms": line.cell(engine) for engine in ("steppe", "ort", "torch")},
            "Against the faster peer": stressed_if_slower(line.gain()),
            "With copies": stressed_if_slower(line.gain("host")),
            "Of peak": percent(share_of_peak(results, line)),
            "Error": error_cell(line.ours),
            "Run": runs_of(results, line.row),
        }
        for line in lines
    ]
    return table(rows, left=2)


def span(gains: list[float]) -> str:
    return " to ".join(dict.fromkeys(times(gain) for gain in (gains[0], gains[-1])))


def race_headline(results: Results) -> str:
    """Counts the wins, the losses and the faults. The losses and the faults are named."""
    lines = [line for line in lines_of(results) if line.ours]
    compared = sorted(((gain, line) for line in lines if (gain := line.gain())), key=lambda pair: pair[0])
    peers = [NAMES[engine] for engine in ("ort", "torch") if any(line.time(engine) for line in lines)]
    wins = [gain for gain, _ in compared if gain >= 1]
    losses = [f"`{line.case}` ({times(gain)})" for gain, line in compared if gain < 1]
    faults = [f"`{line.case}`" for line in lines if fault(line.ours)]
    if not compared and not faults:
        own = [time for line in lines if (time := line.time("steppe"))]
        return f"Steppe takes {min(own):.3g} to {max(own):.3g} ms. No peer was timed."
    rival = f"the faster of {listed(peers)}" if len(peers) > 1 else "".join(peers) or "any peer"
    margin = f", by {span(wins)}" if wins else ""
    sentences = [f"Against {rival}, Steppe is faster on {len(wins)} of {len(lines)} cases{margin}."]
    if losses:
        sentences.append(f"**Slower on {len(losses)}**: {listed(losses)}.")
    if faults:
        sentences.append(f"**Wrong or failed on {len(faults)}**: {listed(dict.fromkeys(faults))}.")
    if unopposed := len(lines) - len(compared) - len(faults):
        sentences.append(f"No peer has a time for {unopposed}.")
    return " ".join(sentences)

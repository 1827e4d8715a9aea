"""Says which run each figure of a results file is from."""

from bench.record import Results, Row
from bench.report.text import listed, plain

NAMES = {"steppe": "Steppe", "ort": "ONNX Runtime", "torch": "PyTorch", "cuda": "CUDA"}


def run_numbers(results: Results) -> dict[str, int]:
    used = {entry["run"] for row in results.rows.values() for entry in row.values()}
    return {name: number for number, name in enumerate((name for name in results.runs if name in used), 1)}


def runs_of(results: Results, row: Row) -> str:
    """A cell such as "2", or "2; PyTorch 1" where a peer's figure is from another run. Empty if there is one run."""
    numbers = run_numbers(results)
    if len(numbers) == 1:
        return ""
    ours = row.get("steppe", {}).get("run")
    others = [f"{NAMES[engine]} {numbers[entry['run']]}" for engine, entry in row.items() if entry["run"] != ours]
    return "; ".join([str(numbers[ours]), *others] if ours else others)


def describe_runs(results: Results) -> str:
    lines = []
    numbers = run_numbers(results)
    for name, number in numbers.items():
        run = results.runs[name]
        facts = [run["card"], run.get("cpu"), f"Steppe at commit {run['commit']}"]
        facts += [f"{NAMES[key]} {version}" for key, version in run["versions"].items() if key != "steppe"]
        if "ort" in run["versions"] and run["card"] != "CPU" and results.suite != "series":
            settings = run.get("options", {}).get("ort_settings")
            facts.append(settings and f"ONNX Runtime's best of {listed(settings)}")
        text = plain("; ".join(filter(None, facts)))
        lines.append(f"- Run {number}: {text}." if len(numbers) > 1 else f"Measured on: {text}.")
    return "\n".join(lines)


def in_brief(results: Results) -> str:
    """The cards and commits of Steppe's figures, and a warning if any ratio is not from a single run."""
    rows = [row for row in results.rows.values() if "steppe" in row]
    runs = [results.runs[row["steppe"]["run"]] for row in rows]
    cards, commits = (", ".join(dict.fromkeys(run[key] for run in runs)) for key in ("card", "commit"))
    apart = [
        NAMES[engine]
        for engine in ("ort", "torch")
        if any(engine in row and row[engine]["run"] != row["steppe"]["run"] for row in rows)
    ]
    return f"{cards}, at {commits}" + (f"; times of {listed(apart)} include some from another run" if apart else "")

"""Adds the results of runs to bench/results/, and generates the documents' figures from that folder.

A result replaces only its own engine's entry for its own case. The generated figures are the tables and the chart of
docs/performance.md, and the headlines of README.md.
"""

from pathlib import Path

from bench.harness import command_line
from bench.record import ROOT, Results, write_whole
from bench.report import documents


def read_publishable(path: Path, commit: str | None) -> Results:
    results = Results.read(path)
    if results.suite not in documents.TABLES:
        raise ValueError(f"{path} is from {results.suite!r}, and only {', '.join(documents.TABLES)} are kept")
    for run in results.runs.values():
        run["commit"] = run["commit"] or commit
        if not run["commit"]:
            raise ValueError(f"{path} has a run made outside a git checkout; name its commit with --commit")
        if run["card"].startswith("Emulated"):
            raise ValueError(f"{path} has a run on the emulator, whose times say nothing about a GPU")
    return results


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("files", nargs="*", type=Path, metavar="RESULTS.json", help="of several, the last counts")
    parser.add_argument("--commit", help="the commit of any run that names none")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to change: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    try:
        kept = documents.read_kept(options.root)
        added = [read_publishable(path, options.commit) for path in options.files]
        for results in added:
            kept[results.suite].merge(results)
        generated = documents.generate(options.root, kept)
        for results in added:
            kept[results.suite].write(options.root / documents.RESULTS)
        for path, text in generated.items():
            write_whole(path, text.encode())
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0

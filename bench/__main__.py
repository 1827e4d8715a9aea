"""The one command of the benchmarks: python -m bench SUITE."""

import argparse
import importlib
import sys

from bench.race.suites import SUITES

# Each module has `main(name, arguments)`, and is imported only when chosen.
COMMANDS = {name: ("bench.race.command", suite.about) for name, suite in SUITES.items()} | {
    "hunt": ("bench.hunt.command", "Random programs at production sizes: wrong answers and performance cliffs"),
    "pack-ort": ("bench.peers.pack_ort", "Packs onnxruntime-gpu small, for a Hopper machine with no network"),
}


def main(arguments: list[str]) -> int:
    listing = "\n".join(f"  {name:15}{about}" for name, (_, about) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        usage="%(prog)s SUITE [OPTION...]",
        description=f"Steppe's benchmarks and accuracy checks. Each suite has a --help.\n\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suite", choices=COMMANDS, metavar="SUITE")
    name = parser.parse_args(arguments[:1]).suite
    return importlib.import_module(COMMANDS[name][0]).main(name, arguments[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Looks for what got slower between two builds of Steppe, by `steppe diff`.

BEFORE and AFTER are `steppe` programs. First both load every model, side by side, which fills the kernel cache. Then
each profiles each case with the GPU to itself, and AFTER compares the two profiles. The exit status is 1 if any case
fails, or is slower by more than the percentage.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path

from bench import zoo
from bench.harness import PRECISIONS, command_line, positive

SLOWER = 3  # The exit status of `steppe diff`.


def run(program: Path, arguments: list[object], options: argparse.Namespace) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in (program.resolve(), *arguments)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=options.timeout, check=False)
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"{program} timed out after {options.timeout} s") from None
    if result.returncode not in (0, SLOWER):
        raise ChildProcessError(f"{program} ended with status {result.returncode}: {result.stderr.strip()[-300:]}")
    return result


def profile(program: Path, case: Path, flags: list[object], options: argparse.Namespace) -> None:
    model = [case.parent / "model.onnx", "--inputs", case, "--device", options.device, "--precision", options.precision]
    run(program, ["profile", *model, *flags], options)


def fill_kernel_caches(cases: list[Path], options: argparse.Namespace) -> None:
    def load(job: tuple[Path, Path]) -> None:
        with suppress(ChildProcessError):  # The timed profile reports it.
            profile(job[1], job[0], ["--runs", 1], options)

    one_of_each_model = {case.parent: case for case in cases}.values()
    with ThreadPoolExecutor(options.together) as pool:
        list(pool.map(load, product(one_of_each_model, (options.before, options.after))))


def is_slower(case: Path, scratch: Path, options: argparse.Namespace) -> bool:
    """Prints a line, and the whole diff if the case is slower."""
    profiles = [scratch / "before.json", scratch / "after.json"]
    flags = ["--runs", options.runs] * bool(options.runs) + ["--without-copies"] * options.without_copies
    for program, path in zip((options.before, options.after), profiles, strict=True):
        profile(program, case, [*flags, "-o", path], options)
    saved = scratch / "diff.json"
    diff = run(options.after, ["diff", *profiles, "--fail-above", options.fail_above, "--top", 5, "-o", saved], options)
    slower = diff.returncode == SLOWER
    print(f"{label(case)}: {diff.stdout if slower else json.loads(saved.read_bytes())['summary']}", flush=True)
    return slower


def label(case: Path) -> str:
    return f"{case.parent.name}/{case.name}"


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    for folder in ("before", "after", "models"):
        parser.add_argument(folder, type=Path, metavar=folder.upper())
    parser.add_argument("targets", nargs="*", metavar="NAME[/CASE]")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=PRECISIONS, default="tf32")
    parser.add_argument("--fail-above", type=float, default=3, metavar="PERCENT", help="default: %(default)s")
    parser.add_argument("--runs", type=positive, help="calls to record in each profile; more see a smaller change")
    parser.add_argument("--without-copies", action="store_true", help="leave the inputs and outputs on the GPU")
    parser.add_argument("--together", type=positive, default=zoo.cores(), help="loads at once: %(default)s")
    parser.add_argument("--timeout", type=positive, default=280, help="seconds for one profile: %(default)s")
    options = parser.parse_intermixed_args(arguments)
    if missing := [str(program) for program in (options.before, options.after) if not program.is_file()]:
        parser.error(f"there is no program {' or '.join(missing)}")
    try:
        cases = zoo.chosen_cases(options.models, options.targets)
    except ValueError as error:
        parser.error(str(error))

    fill_kernel_caches(cases, options)
    slower, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases:
            try:
                if is_slower(case, Path(scratch), options):
                    slower.append(label(case))
            except ChildProcessError as error:
                print(f"{label(case)}: FAILED: {error}", flush=True)
                failed.append(label(case))
    print(f"\nSlower: {', '.join(slower) or 'none'}\nFailed: {', '.join(failed) or 'none'}")
    return int(bool(slower or failed))


if __name__ == "__main__":
    sys.exit(main("compare_builds", sys.argv[1:]))

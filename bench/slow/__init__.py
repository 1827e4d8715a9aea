"""Small models, each a pattern on which some engine is slow. Their weights come from a seed."""

from pathlib import Path

from bench.slow import cliffs, reported  # noqa: F401  (Importing registers the patterns.)
from bench.slow.pattern import PATTERNS

NAMES = list(PATTERNS)


def write(folder: Path) -> None:
    PATTERNS[folder.name]().write(folder)

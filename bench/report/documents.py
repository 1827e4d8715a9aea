"""Fills each generated region of a document: the text between `<!-- generated: NAME -->` and `<!-- end -->`."""

import re
import textwrap
from collections.abc import Callable
from pathlib import Path

from bench.record import Results
from bench.report.chart import chart
from bench.report.hunts import hunt_headline, hunt_table
from bench.report.measures import measure_tables
from bench.report.provenance import describe_runs, in_brief
from bench.report.races import race_headline, race_table

Render = Callable[[Results], str]

RESULTS = Path("bench/results")
PAGES = [Path("README.md"), Path("docs/performance.md")]
CHART = Path("docs/performance.svg")
REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# The suites whose results are kept.
TABLES: dict[str, Render] = {
    **dict.fromkeys(["heavy", "unseen", "slow", "workloads", "series", "architectures", "public"], race_table),
    **dict.fromkeys(["portable", "portable_heavy", "cpu"], race_table),
    **dict.fromkeys(["portable_products", "portable_attention", "calibration"], measure_tables),
    **dict.fromkeys(["hunt", "hunt_more", "hunt_check"], hunt_table),
    **dict.fromkeys(["attention", "products", "optimised", "decoding", "quantized", "triton_server"], measure_tables),
    **dict.fromkeys(["load", "compile", "branches", "threads", "serving", "soak", "overhead"], measure_tables),
}
HEADLINES: dict[str, tuple[str, Render]] = {
    "workloads": ("ResNets, U-Nets, OCR, BERT and detectors", race_headline),
    "series": ("A new input shape at each call", race_headline),
    "architectures": ("Twenty-six other architectures", race_headline),
    "heavy": ("Heavy models in float16", race_headline),
    "unseen": ("Large transformers, all but T5 and BEiT held out from tuning", race_headline),
    "slow": ("Patterns on which some engine is slow", race_headline),
    "hunt": ("Random programs at production sizes, timed", hunt_headline),
    "hunt_check": ("Random programs at production sizes, answers only", hunt_headline),
}
CHARTED = ["heavy", "slow", "workloads"]


def read_kept(root: Path) -> dict[str, Results]:
    return {suite: Results.read_or_start(root / RESULTS, suite) for suite in TABLES}


def has_steppe(results: Results) -> bool:
    return any("steppe" in row for row in results.rows.values())


def headlines(kept: dict[str, Results]) -> str:
    items = (
        f"- **{title}** ({in_brief(kept[suite])}). {headline(kept[suite])}"
        for suite, (title, headline) in HEADLINES.items()
        if has_steppe(kept[suite])
    )
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)


def region(name: str, kept: dict[str, Results]) -> str:
    if name == "headlines":
        return headlines(kept)
    if name not in TABLES:
        raise ValueError(f"a document has a generated region {name!r}, which is no suite")
    if not kept[name].rows:
        return "No run is recorded."
    return f"{TABLES[name](kept[name])}\n\n{describe_runs(kept[name])}"


def generate(root: Path, kept: dict[str, Results]) -> dict[Path, str]:
    """What each document under `root` should hold."""

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}\n{region(match[2], kept)}\n\n{match[3]}"

    pages = {root / page: REGION.sub(fill, (root / page).read_text("utf-8")) for page in PAGES}
    charted = {HEADLINES[suite][0]: kept[suite] for suite in CHARTED if has_steppe(kept[suite])}
    return pages | {root / CHART: chart(charted)}

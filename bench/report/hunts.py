"""The table and the headline of a hunt."""

from bench.hunt.verdict import gain, mean_gain, tally, verdict
from bench.record import Results, Row
from bench.report.provenance import runs_of
from bench.report.text import comparison, plain, stressed_if_slower, table, times

CLIFFS_SHOWN = 10


def cliffs(results: Results) -> list[tuple[float, str]]:
    """Each one's gain and seed, the worst first."""
    return sorted((gain(row) or 1, seed) for seed, row in results.rows.items() if verdict(row) == "CLIFF")


def hunt_headline(results: Results) -> str:
    counts = tally(results.rows.values())
    ran = len(results.rows) - counts["skipped"]
    faults = f"{counts['WRONG']} wrong and {counts['FAILED']} failed"
    sentences = [f"Of {ran} programs, {f'**{faults}**' if counts['WRONG'] or counts['FAILED'] else faults}."]
    if mean := mean_gain(results.rows.values()):
        sentences.append(f"Against the faster peer, the geometric mean is {comparison(mean)}.")
        slower = [value for row in results.rows.values() if (value := gain(row)) and value < 1]
        if slower:
            sentences.append(f"**Slower on {len(slower)}**, by up to {times(min(slower))}.")
            sentences.append(f"Performance cliffs among them: {counts['CLIFF']}.")
    return " ".join(sentences)


def outcome(row: Row) -> str:
    return stressed_if_slower(gain(row)) if verdict(row) == "CLIFF" else f"**{verdict(row).lower()}**"


def hunt_table(results: Results) -> str:
    """Every fault and the worst cliffs."""
    seeds = sorted((seed for seed, row in results.rows.items() if verdict(row) in ("FAILED", "WRONG")), key=int)
    seeds += [seed for _, seed in cliffs(results)[:CLIFFS_SHOWN]]
    rows = [
        {
            "Seed": seed,
            "Program": plain(results.rows[seed]["torch"]["program"]),
            "Steppe": outcome(results.rows[seed]),
            "Run": runs_of(results, results.rows[seed]),
        }
        for seed in seeds
    ]
    skipped = tally(results.rows.values())["skipped"]
    summary = f"{hunt_headline(results)} Seeds skipped because PyTorch could not make or export them: {skipped}."
    return f"{summary}\n\n{table(rows, left=2)}" if rows else summary

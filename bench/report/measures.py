"""The tables of a suite that measures Steppe alone."""

from bench.record import Results
from bench.report.provenance import runs_of
from bench.report.text import figure, plain, table


def cell(value: object) -> str:
    return figure(value) if isinstance(value, float) else plain(str(value))


def measure_tables(results: Results) -> str:
    """Rows that have the same figures share a table."""
    tables: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for label, row in results.rows.items():
        cells = {key: cell(value) for key, value in row["steppe"].items() if key != "run"}
        tables.setdefault(tuple(cells), []).append({"Case": plain(label), **cells, "Run": runs_of(results, row)})
    return "\n\n".join(map(table, tables.values()))

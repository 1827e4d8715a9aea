"""Numbers, tables and sentences in Markdown."""

import math
import re
from collections.abc import Iterable, Sequence


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    if not (rounded := float(f"{value:.3g}")):
        return "0"
    return f"{rounded:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def times(gain: float) -> str:
    """A loss is stated as a win is: how many times longer the slower side takes."""
    return f"{figure(max(gain, 1 / gain))}x"


def comparison(gain: float) -> str:
    return "level" if times(gain) == "1.00x" else f"{times(gain)} {'faster' if gain > 1 else 'slower'}"


def stressed_if_slower(gain: float | None) -> str:
    text = comparison(gain) if gain else ""
    return f"**{text}**" if text.endswith("slower") else text


def percent(share: float | None) -> str:
    return f"{100 * share:.{1 if share < 0.1 else 0}f}%" if share else ""


def plain(text: str) -> str:
    """Escapes what Markdown would act on."""
    return re.sub(r"[\\|*`<&\[]", r"\\\g<0>", text)


def listed(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def table(rows: Sequence[dict[str, str]], left: int = 1) -> str:
    """Each row maps headings to cells. A column with no content is left out. The first `left` are aligned left."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    rules = ["---" if heading in list(rows[0])[:left] else "--:" for heading in headings]
    lines = [headings, rules, *([row[heading] for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

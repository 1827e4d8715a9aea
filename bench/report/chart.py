"""The chart of Steppe against the faster peer, as SVG.

Bars start at the peer's time, on a logarithmic axis, so that a loss is as long as a win of its size.
"""

import math
from xml.etree import ElementTree

from bench.record import Results
from bench.report.provenance import NAMES, in_brief
from bench.report.races import Line, fault, lines_of
from bench.report.text import comparison

WIDTH, ROW_HEIGHT, TOP, HEADING_HEIGHT = 920, 17, 48, 52
PLOT_LEFT, PLOT_RIGHT = 300, 680
DOUBLINGS = 4  # One case can be a hundred times faster. Its bar stops at 16x, and leaves the others their room.
WIN, LOSS, INK, FAINT = "#2166ac", "#d6600f", "#1f2328", "#d0d7de"


class Picture:
    def __init__(self, height: int) -> None:
        size = {"width": str(WIDTH), "viewBox": f"0 0 {WIDTH} {height}", "font-family": "sans-serif", "font-size": "12"}
        self.root = ElementTree.Element("svg", size, xmlns="http://www.w3.org/2000/svg")
        self.box(0, 0, WIDTH, height, "white")  # It must be legible on a dark page too.

    def box(self, x: float, y: float, width: float, height: float, fill: str) -> None:
        place = {"x": x, "y": y, "width": width, "height": height}
        ElementTree.SubElement(self.root, "rect", {key: f"{value:.1f}" for key, value in place.items()}, fill=fill)

    def text(self, x: float, y: float, text: str, anchor: str = "start", fill: str = INK, bold: bool = False) -> None:
        style = {"text-anchor": anchor} | ({"font-weight": "bold"} if bold else {})
        ElementTree.SubElement(self.root, "text", style, x=f"{x:.1f}", y=f"{y:.1f}", fill=fill).text = text


def place(doubling: float) -> float:
    clamped = min(max(doubling, -DOUBLINGS), DOUBLINGS)
    return PLOT_LEFT + (PLOT_RIGHT - PLOT_LEFT) * (clamped + DOUBLINGS) / (2 * DOUBLINGS)


def draw_bar(picture: Picture, top: float, line: Line, name: str) -> None:
    baseline = top + 13
    picture.text(PLOT_LEFT - 12, baseline, name, "end")
    if not (gain := line.gain()):
        picture.text(PLOT_RIGHT + 10, baseline, fault(line.ours), fill=LOSS, bold=True)
        return
    colour, doubling = WIN if gain >= 1 else LOSS, math.log2(gain)
    left, right = sorted([place(0), place(doubling)])
    picture.box(left, top + 3, right - left, ROW_HEIGHT - 5, colour)
    if abs(doubling) > DOUBLINGS:
        picture.box(place(doubling) - math.copysign(12, doubling), top + 3, 3, ROW_HEIGHT - 5, "white")
    peers = line.peer_times()
    rival = NAMES[min(peers, key=peers.__getitem__)]
    picture.text(PLOT_RIGHT + 10, baseline, f"{comparison(gain)}, {rival}", fill=colour)


def draw_group(picture: Picture, top: float, title: str, lines: list[Line]) -> None:
    picture.text(12, top + 24, title, bold=True)
    top += HEADING_HEIGHT
    for tick in range(-DOUBLINGS, DOUBLINGS + 1):
        picture.box(place(tick) - 0.5, top, 1, ROW_HEIGHT * len(lines), FAINT if tick else INK)
        picture.text(place(tick), top - 6, f"{2 ** abs(tick)}x", "middle")
    several_precisions = len({line.precision for line in lines}) > 1
    for index, line in enumerate(lines):
        draw_bar(
            picture,
            top + ROW_HEIGHT * index,
            line,
            f"{line.case} {line.precision}" if several_precisions else line.case,
        )


def chart(suites: dict[str, Results]) -> str:
    """`suites` is by title. In each, the worst case comes first. A case that no peer ran is left out."""
    groups = {}
    for title, results in suites.items():
        lines = [line for line in lines_of(results) if line.gain() or fault(line.ours)]
        groups[f"{title} ({in_brief(results)})"] = sorted(lines, key=lambda line: line.gain() or 0)
    heights = [HEADING_HEIGHT + ROW_HEIGHT * len(lines) for lines in groups.values()]
    picture = Picture(TOP + sum(heights) + 12)
    picture.text(12, 22, "Steppe against the faster peer: the time of one call, with the data on the GPU", bold=True)
    picture.text(place(0) - 6, TOP - 4, "← slower", "end", LOSS)
    picture.text(place(0) + 6, TOP - 4, "faster →", fill=WIN)
    for index, (title, lines) in enumerate(groups.items()):
        draw_group(picture, TOP + sum(heights[:index]), title, lines)
    ElementTree.indent(picture.root, "")
    return ElementTree.tostring(picture.root, "unicode") + "\n"

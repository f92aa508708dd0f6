#!/usr/bin/python3
# SPDX-License-Identifier: MIT
"""Draws docs/performance.svg, and README.md's table of times, from docs/performance.md."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path

# Each headline's label, and the section and case of performance.md that it shows.
HEADLINES = {
    "PyTorch all-reduce, 1.5 KiB": ("PyTorch", "All-reduce of 1.5 KiB"),
    "PyTorch all-reduce, 16 MiB": ("PyTorch", "All-reduce of 16 MiB"),
    "One token of GPT-2, split over two ranks": ("PyTorch", "One token of GPT-2"),
    "Python channel, 1 KiB and a reply": ("PyTorch", "Channel, 1 KiB of bytes"),
    "C all-reduce, 14 KiB": ("Shared memory", "All-reduce of 14 KiB"),
    "C all-reduce, 1 MiB": ("Shared memory", "All-reduce of 1 MiB"),
    "C send, 16 MiB": ("Shared memory", "Send of 16 MiB"),
    "C send over TCP, 8 B": ("The network", "Send of 8 B"),
    "All-reduce over TCP, 1 MiB, eight ranks": ("Collectives", "TCP, worst case"),
}
WIDTH, LEFT, LONGEST_BAR, BAR, ROW = 820, 290, 380, 15, 44  # in pixels
# It has its own background, so it is legible even where the page's colours are not the viewer's.
STYLE = """
svg { font: 12px sans-serif; }
.page { fill: #fff; } text { fill: #1f2328; }
.berth { fill: #2f81d6; } .peer { fill: #afb8c1; }
@media (prefers-color-scheme: dark) {
  .page { fill: #161b22; } text { fill: #e6edf3; } .peer { fill: #59636e; }
}
"""


@dataclass
class Case:
    """The times are in microseconds."""

    ours: float
    peer: str
    theirs: float


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def cases_in(page: str) -> Iterator[tuple[tuple[str, str], Case]]:
    for section in re.split(r"^## ", page, flags=re.M)[1:]:
        title = re.split("[:\n]", section)[0]
        for table in re.findall(r"(?:^\|.*\n)+", section, re.M):
            heading, _, *lines = table.splitlines()
            if "Ratio" in cells(heading):
                for name, ours, peer, theirs, _ in map(cells, lines):
                    yield (title, name), Case(float(ours), peer, float(theirs))


def format_time(microseconds: float) -> str:
    return f"{microseconds:.3g} µs" if microseconds < 999.5 else f"{microseconds / 1000:.3g} ms"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4}" {attributes}>{escape(words)}</text>'


def draw_case(label: str, case: Case, y: int) -> Iterator[str]:
    yield text(LEFT - 10, y + BAR, label, 'text-anchor="end"')
    for kind, name, time, top in (
        ("berth", "berth", case.ours, y),
        ("peer", case.peer, case.theirs, y + BAR + 1),
    ):
        width = LONGEST_BAR * time / max(case.ours, case.theirs)
        yield f'<rect class="{kind}" x="{LEFT}" y="{top}" width="{width:.1f}" height="{BAR}"/>'
        yield text(LEFT + width + 6, top + BAR / 2, f"{name}, {format_time(time)}")


def draw(cases: dict[str, Case]) -> str:
    title = "Time taken by berth and by the fastest alternative"
    height = 64 + ROW * len(cases)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}">',
        '<!-- SPDX-License-Identifier: MIT. "make chart" draws this from performance.md. -->',
        f"<title>{title}</title>",
        f"<style>{STYLE}</style>",
        '<rect class="page" width="100%" height="100%" rx="6"/>',
        text(16, 20, title, 'font-weight="bold" font-size="14"'),
        text(16, 40, "Shorter is faster. Each pair of bars has its own scale."),
    ]
    for number, (label, case) in enumerate(cases.items()):
        lines += draw_case(label, case, 62 + ROW * number)
    return "\n".join([*lines, "</svg>\n"])


def tabulate(cases: dict[str, Case]) -> str:
    return "| Case | berth | Fastest alternative | Its time |\n|---|--:|---|--:|\n" + "".join(
        f"| {label} | {format_time(case.ours)} | {case.peer} | {format_time(case.theirs)} |\n"
        for label, case in cases.items()
    )


def main() -> None:
    published = dict(cases_in(Path("docs/performance.md").read_text(encoding="utf-8")))
    if missing := [key for key in HEADLINES.values() if key not in published]:
        sys.exit(f"docs/performance.md lacks these headline cases: {missing}")
    cases = {label: published[key] for label, key in HEADLINES.items()}
    readme = Path("README.md")
    before, after = re.split(
        r"^\| Case \| berth .*\n(?:\|.*\n)*", readme.read_text(encoding="utf-8"), flags=re.M
    )
    readme.write_text(before + tabulate(cases) + after, encoding="utf-8")
    Path("docs/performance.svg").write_text(draw(cases), encoding="utf-8")


if __name__ == "__main__":
    main()

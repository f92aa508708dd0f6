#!/usr/bin/python3
# SPDX-License-Identifier: MIT
"""Holds the manual to the tree in the current folder, and prints what is wrong.

usage: check.py links|excerpts|names|targets|coverage
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

README = Path("README.md")
PAGES = [README, *sorted(Path("docs").rglob("*.md"))]
# These may name what users cannot reach.
FOR_DEVELOPERS = {"architecture.md", "development.md"}
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
NAME = re.compile(r"(?<![A-Za-z0-9_])(?:berth|BERTH)_\w+")


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def prose(page: Path) -> str:
    return BLOCK.sub("", read(page))


def files_in(*folders: str) -> list[Path]:
    return [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]


def links_of(page: Path) -> Iterator[tuple[str, Path, str]]:
    """Each relative link as it is written, with its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / (path or page.name)).resolve(), anchor


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links() -> Iterator[str]:
    for page in PAGES:
        for link, path, anchor in links_of(page):
            if not path.exists() or not path.is_relative_to(Path.cwd()):
                yield f"{page}: {link} leads to no file"
            elif anchor and anchor not in anchors_of(path):
                yield f"{page}: {link} leads to no heading"


def pattern_of(excerpt: str) -> str:
    """Matches it in code with no white space. A line of ... stands for anything."""
    pieces = re.split(r"^\s*\.\.\.$", excerpt, flags=re.M)
    return ".*?".join(re.escape("".join(piece.split())) for piece in pieces)


def excerpts() -> Iterator[str]:
    for page in PAGES:
        sources = [
            "".join(read(path).split())
            for _, path, _ in links_of(page)
            if path.is_file() and path.is_relative_to(Path("selftests").resolve())
        ]
        for language, code in BLOCK.findall(read(page)):
            if language in ("c", "cpp", "python"):
                if not any(re.search(pattern_of(code), source) for source in sources):
                    yield f"{page}: no example that it links to has:\n{code}"
            elif not language and re.search(r"\bberth_\w+\(.*;$", code, re.M):
                yield f"{page}: code must say its language:\n{code}"


def names_in(paths: Iterable[Path]) -> set[str]:
    """A comment or a page may be out of date itself, so neither counts."""
    texts = (
        re.sub(r"(?<!\S)/\* ?\s.*?\*/", "", read(path), flags=re.S)
        for path in paths
        if path.suffix != ".md" and path.parent.name != "docs"
    )
    return {name for text in texts for name in NAME.findall(text)}


def names() -> Iterator[str]:
    everything = names_in(files_in("include", "kmod", "lib", "tools", "selftests", "debian"))
    public = names_in(
        [*files_in("include", "tools"), Path("lib/core/settings.c"), Path("kmod/trace.h")]
    )
    public |= {name for name in everything if name.startswith("BERTH_TEST_")}
    for page in PAGES:
        known = everything if page.name in FOR_DEVELOPERS else public
        for name in sorted(set(NAME.findall(read(page))) - known):
            if not (name.endswith("_") and any(other.startswith(name) for other in known)):
                yield f"{page}: there is no {name}"


def targets() -> Iterator[str]:
    rules = "\n".join(read(path) for path in [Path("Makefile"), *Path().glob("*/**/*.mk")])
    known = set(" ".join(re.findall(r"^([a-z][\w -]*):(?!=)", rules, re.M)).split())
    for page in PAGES:
        commands = re.findall(r"`make ([^`\n]*)`", prose(page))
        for _, code in BLOCK.findall(read(page)):
            commands += re.findall(r"(?:^|sudo |&& )make ([^#&|;>\n]*)", code, re.M)
        for word in " ".join(commands).split():
            if re.fullmatch(r"[a-z][a-z-]*", word) and word not in known:
                yield f"{page}: there is no make {word}"


def coverage() -> Iterator[str]:
    listed = {path for _, path, _ in links_of(README)}
    linked = {path for page in PAGES for _, path, _ in links_of(page)}
    scripts = [*Path("selftests").rglob("*.sh"), *Path("selftests").rglob("test_*.py")]
    tests = "".join(read(path) for path in scripts if path.name != "manual.sh")
    for page in PAGES[1:]:
        if page.resolve() not in listed:
            yield f"{README} does not list {page}"
    for example in sorted(Path("selftests/examples").glob("*.[cp]*")):
        if example.resolve() not in linked:
            yield f"no page links to {example}"
        if not re.search(rf"(examples/|example \d+ |\./){example.stem}\b", tests):
            yield f"no test runs {example}"
    for header in sorted(Path("include/berth").glob("*.h")):
        if header.resolve() not in linked:
            yield f"no page links to {header}"


if __name__ == "__main__":
    checks = {check.__name__: check for check in (links, excerpts, names, targets, coverage)}
    sys.exit("\n".join(checks[sys.argv[1]]()) or None)

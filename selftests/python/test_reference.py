# SPDX-License-Identifier: MIT
"""docs/python/reference.md is what the docstrings give, and has every public name."""

import enum
import re
import subprocess
import sys
from pathlib import Path

import pytest

import berth

TOP = Path(__file__).resolve().parents[2]
PAGE = (TOP / "docs/python/reference.md").read_text()
CLASSES = [
    name for name in berth.__all__ if name != "Data" and isinstance(getattr(berth, name), type)
]


def test_the_page_is_current():
    command = [sys.executable, TOP / "selftests/docs/reference.py", "--print"]
    written = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    if written != PAGE:
        pytest.fail("docs/python/reference.md is out of date: run selftests/docs/reference.py")


def test_every_exported_name_is_there():
    listed = re.findall(r"^(?:### (?:berth\.)?|\| `)(\w+)(?:$|`)", PAGE, re.M)
    assert set(berth.__all__) <= set(listed)


@pytest.mark.parametrize("name", CLASSES)
def test_every_member_of_a_class_is_there(name):
    """The generator reads the source, so this looks at the classes themselves."""
    kind = getattr(berth, name)
    members = set(kind.__members__) if issubclass(kind, enum.Enum) else set()
    text = ""
    for base in kind.__mro__:
        if base.__module__.startswith("berth"):
            members |= {*vars(base), *getattr(base, "__annotations__", ())}
            text += PAGE.partition(f"\n### {base.__name__}\n")[2].partition("\n### ")[0]
    listed = re.findall(r"^(?:#### \w+\.|\| `)(\w+)", text, re.M)
    public = {member for member in members if not member.startswith("_")}
    assert public and public <= set(listed)

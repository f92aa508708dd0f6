#!/usr/bin/python3
# SPDX-License-Identifier: MIT
"""Writes docs/python/reference.md from the package's docstrings, without importing the package.

usage: reference.py [--print]
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).resolve().parents[2]
PACKAGE = TOP / "lib/python/berth"
PAGE = TOP / "docs/python/reference.md"
WIDTH = 100
QUOTE = '"'
TORCH = "torch/__init__"
SECTIONS = {
    "Regions": ["_region", "_memory"],
    "Shared weights": ["_weights"],
    "Channels": ["_channel"],
    "Communicators": ["_comm", "_collectives"],
    "Requests": ["_request"],
    "Windows": ["_window"],
    "The exchange": ["_exchange"],
    "Topology and policies": ["_topology", "_policy"],
    "The cache and the tuner": ["_cache", "_tuner"],
    "The PyTorch back end": [TORCH],
}
INTRODUCTION = """\
# Python reference

<!-- selftests/docs/reference.py writes this page from the docstrings. Edit those, and run it. -->

This page lists every public name of `berth` and `berth.torch`.
[The Python package](package.md) explains them with examples."""

Definition = ast.ClassDef | ast.FunctionDef


class Field(NamedTuple):
    name: str
    annotation: str
    value: str
    text: str


def parse(module: str) -> ast.Module:
    return ast.parse((PACKAGE / f"{module}.py").read_text())


MODULES = {name: parse(name) for names in [*SECTIONS.values(), ["_common"]] for name in names}
CLASSES = {
    node.name: node
    for module in MODULES.values()
    for node in module.body
    if isinstance(node, ast.ClassDef)
}


def exports_of(module: ast.Module) -> list[str]:
    assignments = (node for node in module.body if isinstance(node, ast.Assign))
    found = next(node for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    return list(ast.literal_eval(found.value))


EXPORTS = exports_of(parse("__init__"))


def markdown(text: str) -> str:
    """Mark calls, strings, exceptions, constants and names with an underscore as code."""

    def mark(match: re.Match[str]) -> str:
        is_code = re.search(r'[_("=]|^(E[A-Z]{4,}|None|True|False|\w+(Error|Group))$', match[0])
        return f"`{match[0]}`" if is_code and match[0][0] != "`" else match[0]

    return re.sub(r'`[^`]*`|"[^"]*"|\w+(?:\.\w+)*(?:\([\w=]*\)|=\w+)?', mark, text)


def docstring(node: Definition | ast.Module) -> str:
    return ast.get_docstring(node) or sys.exit(f"{getattr(node, 'name', '')} has no docstring")


def source(node: ast.AST | None) -> str:
    return "" if node is None else ast.unparse(node).replace("'", QUOTE)


def parameter(argument: ast.arg, default: ast.expr | None) -> str:
    text = f"{argument.arg}: {source(argument.annotation).strip(QUOTE)}"
    return text if default is None else f"{text} = {source(default)}"


def signature(name: str, function: ast.FunctionDef, result: str | None) -> str:
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = list(zip_longest(reversed(positional), reversed(arguments.defaults)))[::-1]
    parts = [parameter(*pair) for pair in pairs if pair[0].arg not in ("self", "cls")]
    if arguments.kwonlyargs:
        parts += ["*", *map(parameter, arguments.kwonlyargs, arguments.kw_defaults)]
    end = ")" if result is None else f") -> {result}"
    text = f"{name}({', '.join(parts)}{end}"
    if len(text) > WIDTH:
        text = "\n".join([f"{name}(", *(f"    {part}," for part in parts), end])
    return f"```pyi\n{text}\n```"


def fields_in(statements: list[ast.stmt]) -> Iterator[Field]:
    """The public names that these statements assign, with the docstrings that follow them."""
    for node, following in zip_longest(statements, statements[1:]):
        if isinstance(node, ast.With):
            yield from fields_in(node.body)
        elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
            for field in fields_in(node.body):
                if re.match(r"self\.[a-z]", field.name):
                    yield field._replace(name=field.name.removeprefix("self."), value="")
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = source(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            text = getattr(following.value, "value", "") if isinstance(following, ast.Expr) else ""
            annotation = source(getattr(node, "annotation", None))
            text = inspect.cleandoc(text) if isinstance(text, str) else ""
            if not name.startswith("_"):
                yield Field(name, annotation, source(node.value), text)


def decorators(node: Definition) -> set[str]:
    return {source(decorator).partition("(")[0] for decorator in node.decorator_list}


def with_bases(node: ast.ClassDef) -> list[ast.ClassDef]:
    """The class and those that it inherits from."""
    bases = [CLASSES[name] for name in map(source, node.bases) if name in CLASSES]
    return [node, *(each for base in bases for each in with_bases(base))]


def table(owner: str, fields: list[Field]) -> str:
    rows = ["| Attribute | Type | Meaning |", "|---|---|---|"]
    for name, annotation, value, text in fields:
        if not text:
            sys.exit(f"{owner}.{name} has no docstring")
        kind = f"`{annotation} = {value}`" if annotation and value else f"`{annotation or owner}`"
        cells = f"`{name}`", kind, markdown(" ".join(text.split()))
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(rows)


def describe_class(node: ast.ClassDef) -> Iterator[str]:
    """The members of a private base are listed as the class's own."""
    family = with_bases(node)
    own = [each for each in family if each is node or each.name not in EXPORTS]
    functions = [item for each in own for item in each.body if isinstance(item, ast.FunctionDef)]
    functions = [item for item in functions if "overload" not in decorators(item)]
    yield f"### {node.name}"
    constructor = next((item for item in functions if item.name == "__init__"), None)
    if constructor and "_core." not in source(constructor.args):
        yield signature(f"berth.{node.name}", constructor, None)
    yield markdown(docstring(node))
    yield from (markdown(docstring(each)) for each in own if each.name == "Collectives")
    if "dataclass" in decorators(node):
        only = ", and takes its fields as keywords" if "kw_only" in source(node) else ""
        yield f"It is a frozen dataclass{only}."
    if "NamedTuple" in map(source, node.bases):
        yield "It is a named tuple."
    for base in family:
        if base not in own:
            yield f"It also has the members of [{base.name}](#{base.name.lower()})."

    fields = {field.name: field for each in reversed(own) for field in fields_in(each.body)}
    public = [item for item in functions if not item.name.startswith("_")]
    for item in public:
        if "property" in decorators(item):
            fields[item.name] = Field(item.name, source(item.returns), "", docstring(item))
    if fields:
        yield table(node.name, list(fields.values()))
    for item in public:
        if item.name not in fields:
            is_on_class = decorators(item) & {"classmethod", "staticmethod"}
            name = f"berth.{node.name}.{item.name}" if is_on_class else item.name
            yield f"#### {node.name}.{item.name}"
            yield signature(name, item, source(item.returns).replace("Self", node.name))
            yield markdown(docstring(item))


def describe_module(name: str) -> Iterator[str]:
    """Functions come first, then classes with methods, and then those that only hold results."""
    module = MODULES[name]
    prefix, exports = ("berth.torch.", exports_of(module)) if name == TORCH else ("berth.", EXPORTS)
    nodes = [node for node in module.body if isinstance(node, Definition) and node.name in exports]
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield f"### {prefix}{node.name}"
            yield signature(prefix + node.name, node, source(node.returns))
            yield markdown(docstring(node))
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    for node in sorted(classes, key=lambda node: "__init__" not in source(node)):
        yield from describe_class(node)


def describe_aliases() -> Iterator[str]:
    yield "## Types in the signatures"
    rows = ["| Name | Definition | Meaning |", "|---|---|---|"]
    for module in MODULES.values():
        for name, annotation, value, text in fields_in(module.body):
            if annotation == "TypeAlias" and text:
                value = value.replace("|", r"\|")
                rows.append(f"| `{name}` | `{value}` | {markdown(text)} |")
    yield "\n".join(rows)


def paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    yield ", ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS) + "."
    yield "## What holds for every call"
    yield markdown(docstring(parse("__init__")).partition("\n\n")[2])
    yield from describe_aliases()
    for title, modules in SECTIONS.items():
        yield f"## {title}"
        for name in modules:
            yield from describe_module(name)


if __name__ == "__main__":
    page = "\n\n".join(paragraphs()) + "\n"
    if sys.argv[1:] == ["--print"]:
        print(page, end="")
    else:
        PAGE.write_text(page)

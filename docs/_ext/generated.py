"""Generates the reference of options, commands and the Python API, and the site's navigation.

A page asks for a part with a line `<!-- generated: NAME -->`, which GitHub does not show.
"""

import argparse
import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import get_type_hints

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

import pytest_inductor_accuracy as package
from pytest_inductor_accuracy import cli
from pytest_inductor_accuracy.api.watching import Watched
from pytest_inductor_accuracy.core.configuration import AXES, Configuration
from pytest_inductor_accuracy.plugin.options import OPTIONS, Option

_MARKER = re.compile(r"^<!-- generated: (.+) -->$", re.MULTILINE)
# In a help text, these are shown as code.
_CODE = re.compile(r"`[^`]+`|(?<![\w-])--[a-z][a-z-]*|[\w.]*_[\w./]*[\w/]")


def _kind(option: Option) -> str:
    name = option.name.replace("-", "_")
    if name in ("suite", "model", *AXES):
        return "axes"
    is_in_id = name in {field.name for field in dataclasses.fields(Configuration)}
    return "variants" if is_in_id else "other options"


def _options(kind: str) -> str:
    rows = [
        (_code(f"--{option.name}", option.metavar), _with_code(option.help), _code(option.key))
        for option in OPTIONS
        if _kind(option) == kind
    ]
    return _table(("option", "meaning", "ini key"), rows)


def _commands() -> str:
    # argparse has no public way to list a parser's arguments.
    actions = cli._parser()._actions
    [commands] = (each for each in actions if isinstance(each, argparse._SubParsersAction))
    return "\n\n".join(
        _command(choice.dest, choice.help or "", commands.choices[choice.dest])
        for choice in commands._choices_actions
    )


def _command(name: str, summary: str, parser: argparse.ArgumentParser) -> str:
    # From Python 3.14 on, the usage line has colours if the build runs in a terminal.
    usage = re.sub(r"\x1b\[[\d;]*m", "", " ".join(parser.format_usage().split()[1:]))
    rows = [
        (_argument(action), _with_code(action.help or ""))
        for action in parser._actions
        if action.dest != "help"
    ]
    table = _table(("argument", "meaning"), rows)
    return f"## {name}\n\n{_with_code(summary)}\n\n```text\n{usage}\n```\n\n{table}"


def _argument(action: argparse.Action) -> str:
    value = None if action.nargs == 0 else str(action.metavar or action.dest)
    return _code(*action.option_strings, value)


def _api(name: str) -> str:
    directive = "autoclass" if isinstance(getattr(package, name), type) else "autofunction"
    return _autodoc(directive, f"{package.__name__}.{name}")


def _returned() -> str:
    returned = get_type_hints(package.assert_compiles_accurately)["return"]
    return _autodoc("autoclass", f"{returned.__module__}.{returned.__name__}")


def _autodoc(directive: str, path: str) -> str:
    return f"```{{eval-rst}}\n.. {directive}:: {path}\n```"


def _navigation(index: str) -> str:
    """A section of the sidebar for each section of the index, with the pages that it lists."""
    trees = []
    for section in index.split("\n## ")[1:]:
        title = section.partition("\n")[0]
        pages = re.findall(r"^\| \[([^]]+)\]\(([^)#]+)\.md\)", section, re.MULTILINE)
        entries = "".join(f"{label.replace('`', '')} <{page}>\n" for label, page in pages)
        trees.append(f"```{{toctree}}\n:hidden:\n:caption: {title}\n\n{entries}```")
    return "\n\n".join(trees)


def _code(*words: str | None) -> str:
    return f"`{' '.join(filter(None, words))}`"


def _with_code(help_text: str) -> str:
    return _CODE.sub(lambda found: _code(found[0].strip("`")), help_text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)


def _fill_in(app: Sphinx, page: str, source: list[str]) -> None:
    parts: dict[str, Callable[[], str]] = {
        **{_kind(option): partial(_options, _kind(option)) for option in OPTIONS},
        **{name: partial(_api, name) for name in package.__all__},
        "returned object": _returned,
        "yielded object": partial(_autodoc, "autoclass", f"{Watched.__module__}.Watched"),
        "commands": _commands,
        "navigation": partial(_navigation, source[0]),
    }
    source[0] = _MARKER.sub(lambda marker: parts[marker[1]](), source[0])


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("source-read", _fill_in)
    return {"parallel_read_safe": True}

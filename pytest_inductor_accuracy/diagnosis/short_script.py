"""Writes a snippet as a few lines of plain torch, fit for a bug report or for a test."""

import io
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..check.check_options import CheckOptions
from ..check.narrowing.arguments import SAVED
from ..check.narrowing.search_for_snippet import Smallest
from ..check.narrowing.snippet import FUNCTION, SEEDING, Snippet, names_read, with_names
from ..check.narrowing.symptoms import Symptom
from ..core.failure import NUMERIC, FailureKind
from ..core.plumbing.credentials import hide_in_settings
from ..core.plumbing.files import write_atomically
from ..core.plumbing.handoff import SHORT_DATA, SHORT_SCRIPT
from ..core.result import Status
from .running_scripts import Ran
from .script import CannotWrite, imports_from_outside, setting_variables

# The script prints this once eager has run.
_EAGER = "eager:"
_PATH = re.compile(r"(output(?:\[\d+\])?|inputs\[(\d+)\])(\.grad)?")
_ALIASES = (FailureKind.EXTRA_ALIAS, FailureKind.LOST_ALIAS)
_WIDTH = 100


def write_short_script(folder: Path, smallest: Smallest, options: CheckOptions) -> None:
    snippet, symptom = smallest.snippet, smallest.symptom
    if symptom.is_hidden:
        raise CannotWrite("only the kernel check sees the fault")
    if options.config.emulate:
        raise CannotWrite("emulation needs more than plain torch")
    calls, saved = snippet.expressions()
    definitions = list(_definitions(snippet, FUNCTION, as_tuple=False))
    body = textwrap.indent("\n".join(_run(snippet, symptom, calls, bool(saved))), "    ")
    ending = "\n".join(_comparison(symptom, options.config.backend))
    head = _head(snippet, symptom, options, is_random=_draws(snippet), loads=bool(saved))
    text = "\n\n\n".join([head, *definitions, f"def run({FUNCTION}):\n{body}", ending])
    (folder / SHORT_SCRIPT).unlink(missing_ok=True)  # Or a kill could pair it with other data.
    (folder / SHORT_DATA).unlink(missing_ok=True)
    if saved:
        torch.save(saved, data := io.BytesIO())
        write_atomically(folder / SHORT_DATA, data.getvalue())
    write_atomically(folder / SHORT_SCRIPT, f"{text}\n".encode())


def short_script_shows(status: Status, ran: Ran) -> bool:
    """Whether a run of the script failed in the cell's way, and not of a fault of its own."""
    exit_code, output, errors = ran.returncode, ran.stdout, ran.stderr
    if _EAGER not in output or not exit_code:
        return False
    if status is Status.CRASH or exit_code != 1:
        return exit_code != 1 and status is not Status.FAIL_TO_RUN
    was_compared = "compiled:" in output and "AssertionError" in errors
    return was_compared if status is Status.FAIL_ACCURACY else "compiled:" not in output


def _head(
    snippet: Snippet, symptom: Symptom, options: CheckOptions, is_random: bool, loads: bool
) -> str:
    comment = f"With torch {torch.__version__}, {_in_words(symptom)}."
    module = options.config.backend.rpartition(":")[0]
    settings = {
        **snippet.settings,
        **({"_inductor.config.fallback_random": True} if is_random else {}),
    }
    setup = [f"torch.{path} = {value!r}" for path, value in hide_in_settings(settings).items()]
    imports = ["import torch", *_imports(snippet), *[f"import {module}"] * bool(module)]
    imports += [f"import torch.{path.partition('.config.')[0]}.config" for path in settings]
    outside = imports_from_outside({module.partition(".")[0]}, options.config.device)
    if options.config.device == "cpu":
        setup += [f"torch.set_num_threads({torch.get_num_threads()})"]
    variables = setting_variables()
    lines = textwrap.wrap(comment, _WIDTH, initial_indent="# ", subsequent_indent="# ")
    lines += ["import os"] * bool(variables) + ["import pathlib"] * loads
    lines += [*variables, *outside, *dict.fromkeys(imports)]
    return "\n\n".join(filter(None, ["\n".join(lines), "\n".join(setup)]))


def _in_words(symptom: Symptom) -> str:
    if symptom.kind is FailureKind.ERROR:
        return "this runs in eager, but raises when it is compiled"
    if symptom.kind is FailureKind.SIGNAL:
        return "this runs in eager, but kills its process when it is compiled"
    if symptom.kind in _ALIASES:
        return "two tensors share memory in just one of the eager and the compiled run"
    if symptom.kind is FailureKind.NAN_OR_INFINITY:
        return "the compiled result disagrees with eager and with float64 on NaN or infinity"
    if symptom.kind in NUMERIC and symptom.compiled_error:
        return (
            f"the compiled result is up to {symptom.compiled_error:.2g} from that of float64, "
            f"and eager's {symptom.eager_error:.2g}"
        )
    return "the compiled result differs from eager's"


def _definitions(snippet: Snippet, name: str, as_tuple: bool) -> Iterator[str]:
    for inner, value in _used_by(snippet).items():
        if isinstance(value, Snippet):
            yield from _definitions(value, inner, as_tuple=True)
    yield snippet.source(name, as_tuple)


def _used_by(snippet: Snippet) -> dict[str, Any]:
    used = {name for each in snippet.statements for name in names_read(each.code)}
    return {name: value for name, value in snippet.namespace.items() if name in used}


def _imports(snippet: Snippet) -> Iterator[str]:
    for name, value in _used_by(snippet).items():
        if isinstance(value, Snippet):
            yield from _imports(value)
        elif isinstance(value, ModuleType):
            yield f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
        elif isinstance(value, float):
            yield f'{name} = float("{value}")'
        else:
            module, own = getattr(value, "__module__", ""), getattr(value, "__name__", "")
            if getattr(sys.modules.get(module), own, None) is not value:
                raise CannotWrite(f"its graph uses {name}, which cannot be imported")
            yield f"from {module} import {own}" + f" as {name}" * (name != own)


def _draws(snippet: Snippet) -> bool:
    """Whether an operator of it takes random numbers."""
    names = (name.removeprefix("aten.") for name in snippet.operators)
    packets = (getattr(torch.ops.aten, name, None) for name in names)
    overloads = (getattr(each, name) for each in packets if each for name in each.overloads())
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def _run(snippet: Snippet, symptom: Symptom, calls: list[list[str]], loads: bool) -> Iterator[str]:
    """The lines that make the calls up to the wrong one, and return what is to be compared."""
    calls, names = calls[: symptom.call + 1], snippet.shown_names
    if loads:
        yield f'{SAVED} = torch.load(pathlib.Path(__file__).with_name("{SHORT_DATA}"))'
    if _draws(snippet) or any("torch.rand" in text for call in calls for text in call):
        yield SEEDING
    parameters = ", ".join(names.values())
    lines = [
        f"torch._dynamo.maybe_mark_dynamic({names[name]}, {list(dimensions)})"
        for name, dimensions in snippet.dynamic.items()
    ]
    lines += _call(snippet, f"output = {FUNCTION}({parameters})")
    if len(calls) == 1:
        yield from (f"{name} = {text}" for name, text in zip(names.values(), calls[0], strict=True))
        yield from lines
    else:
        rows = "".join(f"\n    ({', '.join(call)},)," for call in calls)
        yield f"for ({parameters},) in [{rows}\n]:"
        yield textwrap.indent("\n".join(lines), "    ")
    wrong = _expression(symptom.tensor or "output")
    if symptom.kind in _ALIASES:
        memory = (
            f"{each}.untyped_storage().data_ptr()" for each in (wrong, _expression(symptom.other))
        )
        wrong = " == ".join(memory)
    # A view that reaches beyond its memory could not even be printed.
    yield f"return {wrong}" + ".clone()" * (
        "aten.as_strided" in snippet.operators and not symptom.other
    )


def _call(snippet: Snippet, call: str) -> list[str]:
    lines = [call]
    if snippet.autocast:
        lines = ['with torch.autocast("{}", {}):'.format(*snippet.autocast), f"    {call}"]
    if snippet.trains and len(snippet.outputs) == 1:
        lines += [f"{with_names(snippet.loss, {'y': 'output'})}.backward()"]
    elif snippet.trains:
        lines += [f'sum({snippet.loss} for y in output if getattr(y, "grad_fn", 0)).backward()']
    return lines


def _expression(path: str | None) -> str:
    if not (parts := _PATH.fullmatch(path or "")):
        raise CannotWrite(f"it would have to look at {path}")
    return (f"x{parts[2]}" if parts[2] else parts[1]) + (parts[3] or "")


def _comparison(symptom: Symptom, backend: str) -> Iterator[str]:
    chosen = backend.replace(":", ".") if ":" in backend else f'"{backend}"'
    options = f", backend={chosen}" * (backend != "inductor")
    yield f'print("{_EAGER}", eager := run({FUNCTION}), flush=True)'
    yield f'print("compiled:", compiled := run(torch.compile({FUNCTION}{options})))'
    if symptom.kind in _ALIASES:
        yield "assert compiled == eager"
    elif symptom.tensor:
        limits = f"rtol=0, atol={symptom.tolerance:g}, equal_nan=True"
        yield f"torch.testing.assert_close(compiled, eager, {limits})"

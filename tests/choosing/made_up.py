"""Baselines whose footprints are of a small compiler, so that each line's cells are known."""

import dataclasses
import difflib
import zlib
from datetime import datetime, timedelta, timezone

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.footprints.compiler_sources import (
    KERNEL_HEADER,
    CompilerSources,
    digest_of,
)
from pytest_inductor_accuracy.footprints.footprint import Footprint, footprint_path
from pytest_inductor_accuracy.results.folder import new_file
from pytest_inductor_accuracy.results.run_plan import RunPlan
from tests.records import record, save

PATH = "_inductor/lowering.py"
# A comment names the cells that run its line. `start` is the import of torch.
LOWERING = '''\
import math  # start

LIMIT = 8  # start


@register("erf")  # start
def erf(x):  # start
    """The error function."""
    y = promote(x)  # erf
    return y  # erf


def var(x, correction=1):  # start
    global LIMIT
    size = count(  # var std
        x,
    )
    if size < LIMIT:  # var std
        return two_pass(x)  # var
    try:  # std
        y = welford(x)  # std
    except Unsupported:
        y = fallback(x)
    return y  # std


def unused(x):  # start
    y = promote(x)
    return y
'''
HEADER = """\
#pragma once
#include <cmath>

template <typename T>
struct Welford {
  T mean = T(0);
};

// Merges two parts.
template <typename T>
Welford<T> welford_combine(const Welford<T>& a) {
  return Welford<T>{a.mean};
}

inline float mod(float a, float b) {
  return std::fmod(a, b);
}
"""
NOON = datetime(2026, 1, 10, 12, tzinfo=timezone.utc)


def id_of(operator):
    return record(operator, suite="operators").cell.id


def cells_of(*operators):
    return [Cell.from_id(id_of(operator)) for operator in operators]


def names(ids):
    return [each.split("::")[1] for each in ids]


def lines_of(who, text):
    marked = enumerate(text.split("\n"), 1)
    return [(PATH, number) for number, line in marked if who in line.partition("#")[2].split()]


def save_footprint(folder, cell_id, sources, lines, seconds, at_start=(), **more):
    start = sources.set_of(at_start)
    footprint = Footprint(
        cell_id,
        seconds,
        sources.digest,
        digest_of(start),
        zlib.compress(sources.set_of(lines)),
        more.get("operators", []),
        more.get("functions", []),
    )
    for path, content in zip(
        footprint.shared_paths, (sources.pack(), zlib.compress(start)), strict=True
    ):
        new_file(folder, path).write_bytes(content)
    new_file(folder, footprint_path(cell_id)).write_bytes(footprint.pack())


def save_night(folder, text=LOWERING, operators=("erf", "var", "std", "abs"), day=0, failing=()):
    """Each cell takes 10 seconds."""
    started = NOON + timedelta(days=day)
    records = [
        record(name, "fail_to_run" if name in failing else "pass", suite="operators", seconds=10)
        for name in operators
    ]
    save(folder, *(dataclasses.replace(each, started=started) for each in records))
    RunPlan(list(map(id_of, operators)), started=started).write(folder)
    sources = CompilerSources({PATH: text, KERNEL_HEADER: HEADER})
    for name in operators:
        save_footprint(
            folder,
            id_of(name),
            sources,
            lines_of(name, text),
            10,
            lines_of("start", text),
            operators=[f"aten.{name}"],
            functions=["Welford", "welford_combine"] if name == "std" else [],
        )
    return folder


def diff_of(old, new, text=LOWERING, path=f"torch/{PATH}", context=3):
    assert text.count(old) == 1
    versions = (each.splitlines(keepends=True) for each in (text, text.replace(old, new)))
    return "".join(difflib.unified_diff(*versions, f"a/{path}", f"b/{path}", n=context))

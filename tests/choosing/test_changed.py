"""Which cells a diff selects."""

import subprocess

import pytest

from pytest_inductor_accuracy.choosing.choice_account import account_for
from pytest_inductor_accuracy.choosing.chooser import CellChooser, Wishes
from pytest_inductor_accuracy.choosing.diff_file import read_diff
from pytest_inductor_accuracy.choosing.edits import find_edits
from pytest_inductor_accuracy.choosing.past_runs import read_past_runs
from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.footprints.compiler_sources import KERNEL_HEADER, CompilerSources
from pytest_inductor_accuracy.footprints.kernel_helpers import TRITON_HELPERS, helpers_used_by
from pytest_inductor_accuracy.results.baseline import read_baseline
from tests.choosing.made_up import (
    HEADER,
    LOWERING,
    PATH,
    cells_of,
    diff_of,
    id_of,
    names,
    save_footprint,
    save_night,
)
from tests.records import record, save

ALL = ["abs", "erf", "std", "var"]
UNREACHED, ANY = "changed lines that no cell reaches", "changes that may affect any cell"


@pytest.fixture
def choose(tmp_path):
    def choose(diff, budget=None, operators=ALL):
        if not (tmp_path / "nights").exists():
            save_night(tmp_path / "nights/first")
        (tmp_path / "it.diff").write_bytes(diff if isinstance(diff, bytes) else diff.encode())
        past = read_past_runs(read_baseline(tmp_path / "nights"))
        wishes = Wishes(past, read_diff(tmp_path / "it.diff"), budget)
        return account_for(CellChooser(cells_of(*operators), wishes))

    return choose


def selected(choice):
    return sorted(names(choice.chosen))


@pytest.mark.parametrize(
    ("old", "new", "cells"),
    [
        ("two_pass(x)", "two_pass(-x)", ["var"]),
        ("size < LIMIT", "size <= LIMIT", ["std", "var"]),
        ("        x,\n", "        x.T,\n", ["std", "var"]),
        ("correction=1", "correction=0", ["std", "var"]),
        ("    global LIMIT\n", "", ["std", "var"]),
        ("    y = promote(x)  # erf\n", "", ["erf"]),
        ("    try:", "    x = x.float()\n    try:", ["std"]),
        ("except Unsupported", "except Exception", ["std"]),
        ("  # var\n", "  # var\n    else:\n        x = -x\n", ["std", "var"]),
        ("  # erf\n\n", "  # erf\n    pass\n\n", ["erf"]),
    ],
)
def test_an_edit_selects_the_cells_that_get_to_it(choose, old, new, cells):
    choice = choose(diff_of(old, new))
    assert (selected(choice), choice.lists, choice.problem) == (cells, {}, "")


@pytest.mark.parametrize(
    "diff",
    [
        diff_of("LIMIT = 8", "LIMIT = 9"),
        diff_of('register("erf")', 'register("erfc")'),
        diff_of("def unused", '@register("abs")\ndef other(x):\n    return x\n\n\ndef unused'),
        diff_of("def unused", "def erf(x):\n    return x\n\n\ndef unused"),
        diff_of("import math", "import cmath as math"),
        diff_of("    return y  # erf", "  return y"),
        diff_of("a", "b", "a\n"),
        diff_of("a", "b", "a\n", "aten/src/ATen/native/UnaryOps.cpp"),
        diff_of("a", "b", "a\n", "third_party/ideep"),
        diff_of("<cmath>", "<math.h>", HEADER, f"torch/{KERNEL_HEADER}"),
        f"diff --git a/torch/{PATH} b/torch/l.py\nrename from torch/{PATH}\nrename to torch/l.py\n",
        f"diff --git a/torch/{PATH} b/torch/{PATH}\nindex 1234567..89abcde 100644\n",
        "--- /dev/null\n+++ b/torch/_inductor/new.py\n@@ -0,0 +1 @@\n+x = 1\n",
    ],
)
def test_a_change_that_cannot_be_placed_selects_every_cell_and_says_why(choose, diff):
    choice = choose(diff)
    assert (selected(choice), list(choice.lists), choice.problem) == (ALL, [ANY], "")


def test_of_a_broad_change_the_cells_with_an_operator_that_it_names_come_first(choose):
    diff = diff_of("a", "return x.abs();", "a\n", "aten/src/ATen/cpu/vec/vec_base.h")
    assert selected(choose(diff, budget=10)) == ["abs"]


def test_a_new_name_matters_only_where_it_is_used(choose):
    added = "import os\nfrom a import b\n\nNEW = 1\n\n\ndef helper(x):\n    return x\n\n\nLIMIT = 8"
    changed = LOWERING.replace("LIMIT = 8", added)
    second = diff_of("two_pass(x)", "helper(x)", changed)
    assert selected(choose(diff_of("LIMIT = 8", added) + second)) == ["var"]


def test_lines_that_no_cell_reaches_are_named_and_alone_they_are_no_pass(choose):
    choice = choose(diff_of("fallback(x)", "fallback(-x)"))
    assert choice.lists == {UNREACHED: [f"torch/{PATH}:23: y = fallback(-x)"]}
    assert (choice.chosen, "not checked" in choice.problem) == ([], True)
    both = choose(
        diff_of(
            "welford(x)  # std\n    except Unsupported:\n        y = fallback(x)",
            "welford(-x)\n    except Unsupported:\n        y = fallback(-x)",
        )
    )
    assert (selected(both), both.lists, both.problem) == (["std"], choice.lists, "")


@pytest.mark.parametrize(
    "diff",
    [
        diff_of("The error function", "Gauss's error function"),
        diff_of("count(  # var std\n        x,\n    )", "count(x)  # On one line."),
        diff_of("a", "b", "a\n", "test/inductor/test_torchinductor.py"),
        diff_of("a", "b", "a\n", "torch/_inductor/README.md"),
        diff_of("Merges", "Joins", HEADER, f"torch/{KERNEL_HEADER}"),
    ],
)
def test_a_diff_of_no_code_selects_nothing_and_is_no_pass(choose, diff):
    choice = choose(diff)
    assert (choice.chosen, choice.lists) == ([], {})
    assert "changes no code" in choice.problem


def test_a_function_of_the_header_selects_the_cells_whose_kernels_use_it(choose):
    def of_header(old, new):
        return choose(diff_of(old, new, HEADER, f"torch/{KERNEL_HEADER}"))

    assert selected(of_header("T(0)", "T(1)")) == ["std"]
    assert selected(of_header("  return Welford", "  a.mean++;\n  return Welford")) == ["std"]
    assert of_header("fmod(a, b)", "fmod(b, a)").lists == {
        UNREACHED: [f"torch/{KERNEL_HEADER}:16: return std::fmod(b, a);"]
    }
    code = "#include <cpp_prefix.h>\nwelford_combine(x);"
    assert helpers_used_by(code, {KERNEL_HEADER: HEADER}) == ["Welford", "welford_combine"]


def test_python_never_runs_a_triton_function_so_it_goes_by_its_name():
    old = "@triton.jit\ndef inner(x):\n    return x\n\n@triton.jit\ndef outer(x):\n    inner(x)\n"
    new = old.replace("return x", "return -x")
    assert [edit.helper for edit in find_edits(TRITON_HELPERS, old, new)] == ["inner"]
    assert helpers_used_by("triton_helpers.outer(x)", {TRITON_HELPERS: old}) == ["inner", "outer"]
    (elsewhere,) = find_edits("_inductor/kernel/mm.py", old, new)
    assert not (elsewhere.helper or elsewhere.lines)


MOVED = LOWERING.replace("import math", "import math\n" + "import os\n" * 13)


@pytest.mark.parametrize("context", [0, 1, 3, 100])
@pytest.mark.parametrize("now", [MOVED, MOVED.replace("size < LIMIT", "size < 2 * LIMIT")])
def test_lines_may_have_moved_and_their_context_changed_since_the_baseline(choose, now, context):
    assert selected(choose(diff_of("two_pass(x)", "two_pass(-x)", now, context=context))) == ["var"]


def test_an_unreached_line_has_its_number_in_the_users_file(choose):
    (line,) = choose(diff_of("fallback(x)", "fallback(-x)", MOVED)).lists[UNREACHED]
    assert MOVED.split("\n")[int(line.split(":")[1]) - 1].strip() == "y = fallback(x)"


def test_a_line_that_stands_twice_is_not_guessed_at(choose, tmp_path):
    twice = LOWERING + "\n\ndef other(x):  # start\n    y = promote(x)\n    return y  # abs\n"
    save_night(tmp_path / "nights/first", twice)
    diff = (
        f"--- a/torch/{PATH}\n+++ b/torch/{PATH}\n@@ -28 +28 @@\n-    y = promote(x)\n+    y = x\n"
    )
    assert selected(choose(diff)) == ALL


@pytest.mark.parametrize(
    "options", [[], ["-U0"], ["--no-prefix"], ["--color"], ["--relative=torch"]]
)
def test_a_diff_is_read_as_git_writes_it(choose, tmp_path, options):
    def git(*words):
        return subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True).stdout

    (file := tmp_path / "torch" / PATH).parent.mkdir(parents=True)
    file.write_text(LOWERING)
    git("init")
    git("add", file)
    file.write_text(LOWERING.replace("    try:", "    x = -x\n    try:"))
    assert selected(choose(git("diff", *options))) == ["std"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_diff_is_read_as_windows_saves_it(choose, encoding):
    diff = diff_of("two_pass(x)", "two_pass('é')").replace("\n", "\r\n")
    assert selected(choose(diff.encode(encoding))) == ["var"]


@pytest.mark.parametrize(
    "text",
    [
        *("", "Some notes.\n", "diff --cc a.py\n"),
        diff_of("LIMIT = 8", "LIMIT = 9")[:-60],
        diff_of("LIMIT = 8", "LIMIT = 9").replace("@@ -", "@@\xa0-"),
    ],
)
def test_a_file_that_is_no_whole_diff_is_an_error_with_its_name(choose, text):
    with pytest.raises(InputError, match=r"--changed: .*it\.diff"):
        choose(text)


def test_cells_without_a_footprint_and_those_that_failed_lately_are_kept(choose, tmp_path):
    save_night(tmp_path / "nights/old", day=-30, failing=["std"])
    save_night(tmp_path / "nights/recent", day=-2, failing=["abs"])
    save_night(tmp_path / "nights/last")
    diff = diff_of("two_pass(x)", "two_pass(-x)")
    assert names(choose(diff, operators=[*ALL, "sin"]).chosen) == ["var", "abs", "sin"]
    # They do not make up for a change that no cell reaches.
    assert choose(diff_of("fallback(x)", "x"), operators=[*ALL, "sin"]).problem


def test_each_footprint_is_read_against_its_own_version(choose, tmp_path):
    save_night(tmp_path / "nights/older", operators=["var", "erf"], day=-1)
    save_night(tmp_path / "nights/newer", MOVED, operators=["std", "abs"])
    assert selected(choose(diff_of("size < LIMIT", "size > LIMIT", MOVED))) == ["std", "var"]


def test_a_budget_reaches_every_edit_first_and_names_those_beyond_it(choose):
    diff = diff_of("size < LIMIT", "size > LIMIT") + diff_of("y  # erf", "-y")
    assert "erf" in selected(choose(diff, budget=20))
    assert (
        len(choose(diff, budget=10).lists["changed lines that only cells beyond the budget reach"])
        == 1
    )
    assert "--budget" in choose(diff, budget=9).problem


def test_a_damaged_footprint_is_an_error_with_its_name(choose, tmp_path):
    folder = save_night(tmp_path / "nights/first") / "footprints"
    for file in [*folder.glob("shared/*"), next(folder.glob("*.footprint"))]:
        whole = file.read_bytes()
        file.write_bytes(whole[:-3])
        with pytest.raises(InputError, match=file.name):
            choose(diff_of("LIMIT = 8", "LIMIT = 9"))
        file.write_bytes(whole)


def test_a_hunk_that_fits_in_two_places_selects_the_cells_of_both(choose, tmp_path):
    body = "    a = 1\n    if a:\n        b = 2\n        c = 3  # "
    save_night(tmp_path / "nights/first", f"def f():\n{body}erf\ndef g():\n{body}var\n")
    hunk = "@@ -50,3 +50,3 @@\n     a = 1\n-    if a:\n+    if not a:\n         b = 2\n"
    assert selected(choose(f"--- a/torch/{PATH}\n+++ b/torch/{PATH}\n{hunk}")) == ["erf", "var"]


def test_cells_that_run_more_of_a_changed_file_get_a_share_of_the_budget(choose, tmp_path):
    operators = ["abs", "cos", "erf", "sin", "std", "var"]
    folder = save(tmp_path / "nights/first", *(record(o, suite="operators") for o in operators))
    text = "def register():\n    scale = 1\ndef use():\n    pass\n"
    sources = CompilerSources({PATH: text, "_dynamo/other.py": "x\n" * 100})
    for index, name in enumerate(operators):
        others = [("_dynamo/other.py", 10 * index + n) for n in range(1, 10)]
        lines = [(PATH, 2), *([(PATH, 4)] if name == "var" else others)]
        save_footprint(folder, id_of(name), sources, lines, 10)
    assert "var" in selected(choose(diff_of("1", "2", text), 40, operators))

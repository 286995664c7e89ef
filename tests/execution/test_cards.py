"""What a card's cells need of the machine: a share, an environment, a cache and a command."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.plumbing import shells
from pytest_inductor_accuracy.core.plumbing.variables import inherited_variables
from pytest_inductor_accuracy.execution import cards
from pytest_inductor_accuracy.execution.admission import Ticket
from pytest_inductor_accuracy.execution.caches import Caches
from pytest_inductor_accuracy.execution.environment import child_environment

H100 = 78 << 30


def share(model="BertForMaskedLM", free=H100, settings=None, **config):
    cell = Cell("huggingface", model, Configuration(**{"device": "cuda", **config}))
    return cards.share_for(Job(cell, inductor_config=settings or {}), free)


def test_eight_ordinary_cells_fit_a_large_card_and_a_large_one_takes_it_all():
    assert cards.most_at_once(Ticket("cell", 0, "cuda", 1, share())) >= 8
    assert share("BlenderbotForCausalLM", mode="training") == 1


@pytest.mark.parametrize(
    "why",
    [
        {"max_autotune": True},
        {"settings": {"max_autotune_gemm": True}},
        {"settings": {"coordinate_descent_tuning": True}},
        {"free": None},
        {"device": "hpu"},
    ],
    ids=str,
)
def test_some_cells_get_the_card_to_themselves(why):
    assert share(**why) == 1


def test_cpu_cells_see_no_card_of_any_maker(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "ZE_AFFINITY_MASK": "127"}
    assert hidden.items() <= child_environment("cpu", tmp_path, 2).items()
    assert child_environment("cuda", tmp_path, 2)["HIP_VISIBLE_DEVICES"] == "0"


def test_windows_keeps_inductors_own_number_of_compile_threads(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_COMPILE_THREADS", raising=False)
    assert child_environment("cuda", tmp_path, 3)["TORCHINDUCTOR_COMPILE_THREADS"] == "3"
    with mock.patch.object(sys, "platform", "win32"):
        assert "TORCHINDUCTOR_COMPILE_THREADS" not in child_environment("cuda", tmp_path, 3)


def test_tritons_variables_are_recorded_but_its_cache_is_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", "elsewhere")
    assert [name for name in inherited_variables() if "TRITON" in name] == ["TRITON_INTERPRET"]
    assert "TRITON_CACHE_DIR" not in child_environment("cuda", tmp_path, 2)


@pytest.mark.parametrize("loss", ["evicted", "torn", "deleted"])
def test_an_entry_of_tritons_cache_goes_as_a_whole(tmp_path, loss):
    caches = Caches(tmp_path, limit=35 if loss == "evicted" else 100)
    entries = caches.for_this_torch / "triton" / "0"
    for age, name in enumerate(["A/k.json", "A/k.cubin", "B/k.json", "B/k.cubin"]):
        (entries / name).parent.mkdir(parents=True, exist_ok=True)
        (entries / name).write_bytes(bytes(10))
        os.utime(entries / name, (1000 - age, 1000 - age))
    caches.close()
    if loss == "torn":
        (entries / "B/k.cubin").write_bytes(b"")
    if loss == "deleted":
        (entries / "B/k.cubin").unlink()
    Caches(tmp_path)
    left = sorted(path.relative_to(entries).as_posix() for path in entries.glob("*/*"))
    assert left == ["A/k.cubin", "A/k.json"]


AWKWARD = ["a.py::net[it's $HOME; `x` \u2019 & %PATH%]", "-cpytest.ini", "--x=(1, 2)"]


@pytest.mark.parametrize(("shell", "program"), [("posix", "sh"), ("powershell", "pwsh")])
def test_a_rerun_command_keeps_its_words_and_variables_in_a_real_shell(shell, program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    words = [
        sys.executable,
        "-c",
        "import os, sys; print(ascii([os.environ['A_B'], *sys.argv[1:]]))",
    ]
    command = shells.shell_command([*words, *AWKWARD], [("A_B", "it's $x")], shell)
    printed = subprocess.check_output([program, "-c", command], text=True)
    assert printed.strip() == ascii(["it's $x", *AWKWARD])


def test_a_rerun_command_for_cmd_escapes_its_operators():
    command = shells.shell_command(["pytest", "a[x & y]"], [("A", "1")], "cmd")
    assert command == 'set "A=1" && pytest ^"a[x ^& y]^"'


@pytest.mark.parametrize(
    ("parents", "start"),
    [(["py.exe", "pwsh.exe", "cmd.exe"], "${env:A}"), (["CMD.EXE", "pwsh.exe"], "set ")],
)
def test_on_windows_the_nearest_shell_decides(parents, start):
    shells._windows_shell.cache_clear()
    processes = [mock.Mock(**{"name.return_value": name}) for name in parents]
    with (
        mock.patch.object(sys, "platform", "win32"),
        mock.patch("psutil.Process.parents", return_value=processes),
    ):
        assert shells.shell_command(["pytest"], [("A", "1")]).startswith(start)

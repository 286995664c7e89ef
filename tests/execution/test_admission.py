import contextlib
import subprocess
import sys
import time

import psutil
import pytest

from pytest_inductor_accuracy.catalog.estimates import estimate_memory
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.plumbing import handoff, resources
from pytest_inductor_accuracy.execution.admission import Queue, Ticket

GIB = 1 << 30


class MustWait(Exception):
    pass


def refuse():
    raise MustWait


@pytest.fixture
def admitted(tmp_path):
    """Tries to admit a cell on 2 cores and 20 GiB, and keeps it running. None if it must wait."""
    queue = Queue(tmp_path, cores=2, memory=20 * GIB)
    with contextlib.ExitStack() as running:

        def try_cell(gibibytes, device="cpu", cards=1, share=1.0):
            ticket = Ticket("cell", gibibytes * GIB, device, cards, share)
            with contextlib.suppress(MustWait):
                running.enter_context(queue.admit(ticket, refuse))
                return ticket

        try_cell.queue = queue
        yield try_cell


def test_no_more_cells_run_than_there_are_cores(admitted):
    assert admitted(1) and admitted(1)
    assert not admitted(1)


def test_cells_run_together_only_if_their_memory_fits(admitted):
    assert admitted(15)
    assert not admitted(6)
    assert admitted(5)


def test_a_cell_beyond_the_budget_runs_alone(admitted):
    assert admitted(22)
    assert not admitted(1)


def test_a_small_cell_does_not_overtake_a_waiting_large_one(admitted):
    assert admitted(15)
    admitted.queue.post(Ticket("large", 15 * GIB, "cpu"))
    assert not admitted(1)


def test_a_dead_workers_place_is_freed(admitted):
    admitted.queue.post(Ticket("lost", 20 * GIB, "cpu", owner=2**22 + 1, admitted=True))
    assert admitted(10)


def test_a_cell_that_needs_a_whole_card_gets_a_free_one(admitted):
    assert admitted(1, "cuda")
    assert not admitted(1, "cuda")
    assert admitted(1, "cuda", cards=2).card == 1


def test_cells_share_a_card_while_their_memory_fits(admitted):
    first = admitted(1, "cuda", share=0.6)
    assert not admitted(1, "cuda", share=0.5) and not admitted(1, "cuda", share=1.0)
    assert not admitted.queue.has_shared_card(first)
    second = admitted(1, "cuda", share=0.4)
    assert (second.card, *map(admitted.queue.has_shared_card, (first, second))) == (0, True, True)


def test_an_empty_card_is_used_before_one_is_shared(admitted):
    tickets = [admitted(1, "cuda", cards=2, share=0.1) for _ in range(2)]
    assert [ticket.card for ticket in tickets] == [0, 1]
    assert not any(map(admitted.queue.has_shared_card, tickets))


def test_estimates_follow_the_model_and_the_mode():
    def gibibytes(model, **config):
        return estimate_memory(Cell("huggingface", model, Configuration(**config))) / GIB

    assert gibibytes("ElectraForCausalLM") < 3
    assert 10 < gibibytes("BlenderbotForCausalLM") < 14
    assert gibibytes("BlenderbotForCausalLM", mode="training") > 60
    assert gibibytes("BlenderbotForCausalLM", scale="small") < 3


def test_a_model_that_stays_large_at_small_scale_gets_its_memory():
    config = Configuration(mode="training", shape="dynamic", scale="small")
    # This cell peaks at 7.5 GiB: its classifier has no repeats to drop.
    assert 7 < estimate_memory(Cell("torchbench", "vgg16", config)) / GIB < 9
    assert estimate_memory(Cell("torchbench", "resnet18", config)) / GIB < 3


def test_a_containers_limits_count(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "job/memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "job/cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    limits = (resources.total_memory(), resources.available_memory(), resources.usable_cores())
    assert limits == (1000, 700, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's way to start a program")
def test_a_program_that_a_cell_is_starting_does_not_double_its_memory(tmp_path):
    # The new process waits to open the pipe, before it has memory of its own.
    starting = (
        "import os, sys; held = b'x' * (1 << 28); os.mkfifo('pipe'); "
        "opening = os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0; "
        "os.posix_spawn(sys.executable, ['python', '-V'], {}, file_actions=[opening])"
    )
    with subprocess.Popen([sys.executable, "-c", starting], cwd=tmp_path) as cell:
        (tmp_path / handoff.PID).write_text(str(cell.pid))
        while cell.poll() is None and not psutil.Process(cell.pid).children():
            time.sleep(0.05)
        used = Ticket("cell", GIB, "cpu", folder=str(tmp_path)).memory_in_use()
        (tmp_path / "pipe").write_text("")
    assert GIB / 4 < used < GIB / 2

"""The jobs in examples/jobs/ pass with the same bits, and fail with one kernel off by 2%."""

import contextlib
import os
import re
import runpy
import subprocess
import sys
from unittest import mock

import pytest
import torch

from pytest_inductor_accuracy import watch_compiled
from tests.conftest import CHECKOUT
from tests.test_quickstart import BLOCK, assert_shows
from tests.watch import spoiling
from tests.watch.jobs import records
from tests.watch.test_command import watch

JOBS = CHECKOUT / "examples/jobs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
MATRIX = {
    "trainer": ([sys.executable], ["trainer_with_lora.py"], "backward"),
    "generate": ([sys.executable], ["generate_from_static_cache.py"], "forward"),
    "ddp": (TORCHRUN, ["train_on_ranks.py", "ddp"], "backward"),
    "fsdp": (TORCHRUN, ["train_on_ranks.py", "fsdp"], "forward"),
    "tp": (TORCHRUN, ["train_on_ranks.py", "tp"], "forward"),
}


def said(word, output):
    return re.search(rf"^{word}: (\w+)$", output, re.MULTILINE)[1]


def command_of(job, options, spoilt=False):
    launcher, (script, *arguments), kind = MATRIX[job]
    spoiler = [spoiling.__file__, kind, str(int(launcher is TORCHRUN))] * spoilt
    return [*launcher, *spoiler, str(JOBS / script), *arguments, *options]


def assert_fault_is_named(project, job, options):
    command = command_of(job, options, spoilt=True)
    code, output, errors = watch(project, "--results-dir=wrong", "--", *command, **ON_LOOPBACK)
    *others, wrong = sorted(records("wrong"), key=lambda record: record["id"].partition("[")[2])
    assert (code, wrong["status"]) == (1, "fail_accuracy") and said("digest", output)
    assert wrong["kernel"] == said("spoilt", output) and wrong["reason"] in errors
    if MATRIX[job][0] is TORCHRUN:
        assert wrong["reason"].endswith(", on rank 1") and wrong["id"].endswith("[rank1]")
        (other,) = others
        assert (other["status"], other["kernel_coverage"]) == ("pass", 1)
        assert "and its rewrites" in other["detail"]


@pytest.mark.skipif(
    torch.__version__.partition("+")[0] != "2.14.1", reason="another torch may not have this fault"
)
def test_the_readme_shows_what_the_command_prints(project):
    section = (CHECKOUT / "README.md").read_text(encoding="utf-8").partition("## Watch a job")[2]
    (_, command), (_, shown), *_ = BLOCK.findall(section)
    assert command.split()[:4] == ["inductor-accuracy", "watch", "--", "python"]
    code, output, errors = watch(project, "--", sys.executable, CHECKOUT / command.split()[4])
    assert code == 1
    assert_shows(output + errors, shown)


def test_a_fault_on_one_rank_is_named_with_that_rank(project):
    assert_fault_is_named(project, "tp", ["--bf16"])


@pytest.mark.parametrize(("job", "options"), [("trainer", ["--bf16"]), ("generate", [])])
def test_a_job_as_a_block_of_code(job, options, monkeypatch, capsys):
    pytest.importorskip("peft")
    _, (script,), kind = MATRIX[job]
    monkeypatch.setattr(sys, "argv", [script, *options])

    def run(*contexts):
        torch.compiler.reset()
        with contextlib.ExitStack() as entered:
            entered.enter_context(mock.patch.dict(os.environ))  # A Trainer sets variables.
            given = [entered.enter_context(each) for each in contexts]
            runpy.run_path(str(JOBS / script))
        return said("digest", capsys.readouterr().out), *given

    digest, watched = run(watch_compiled())
    assert run() == (digest,) and (watched.kernel_coverage, watched.notes) == (1, [])
    with pytest.raises(AssertionError) as raised:
        run(spoiling.spoiling_a_kernel(kind), watch_compiled())
    assert f"kernel {said('spoilt', capsys.readouterr().out)} leaves" in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--bf16"]], ids=["float32", "bf16"])
@pytest.mark.parametrize("job", MATRIX)
def test_a_job_under_the_command(project, job, options):
    command, environment = command_of(job, options), project.environment | ON_LOOPBACK
    plain = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    code, output, _ = watch(project, "--results-dir=right", "--", *command, **ON_LOOPBACK)
    assert (code, said("digest", output)) == (0, said("digest", plain.stdout))
    for record in records("right"):
        assert record["kernel_coverage"] == 1 and "but not its rewrites" not in record["detail"]
    assert_fault_is_named(project, job, options)

"""`assert_compiles_accurately` on several gloo ranks. rank_cases.py has what they run."""

import json
import os
import re
import subprocess
import sys

import pytest
from torch import distributed

from pytest_inductor_accuracy import assert_compiles_accurately
from tests.checking import randn
from tests.conftest import CHECKOUT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback device is named lo")

PASSED = "passed"
WRONG = r"AssertionError: fail_accuracy: on rank \d, "
WRONG_ON_ONE = "AssertionError: fail_accuracy: on rank 1, "
WRONG_KERNEL = f"(?s){WRONG_ON_ONE}.*kernel cpp_fused"
MODELS = ("all_reduce", "functional", "ddp", "fsdp", "tensor_parallel")

# Each case, and what both ranks must end with. That later cases work shows that they are in step.
QUICK = {
    "raises_before_any_collective": "AssertionError: eager_1st_run_fail: on rank 1, .* mat1",
    "raises_between_collectives": "AssertionError: eager_1st_run_fail: on rank 1, LookupError",
    **{
        f"compiler_raises {model}": "AssertionError: fail_to_run: on rank 1, .*LookupError"
        for model in MODELS
    },
    "skips": "SkipTest: on rank 1, not today",
    "fails_itself": "RuntimeError: on rank 1, the check itself failed",
    "other_keywords": "RuntimeError: on rank 1, .*rank 0 has ended",
    "wrong_keyword": "InputError: on rank 1, .*Did you mean training",
    "drops_a_collective": "AssertionError: fail_to_run: .* allreduce .* rank 1 makes none",
    "other_sizes": "AssertionError: eager_1st_run_fail: .* with 32 of .* with 48 of",
    "is_unsteady": "AssertionError: eager_two_runs_differ: on rank 0, ",
    "wrong_after_the_last_collective": WRONG_ON_ONE,
    "sends": WRONG_ON_ONE,
    "has_no_fp64": "passed.*reinterprets the bits",
    "has_state_and_a_graph_break": PASSED,
    "ddp_that_cannot_be_copied": "passed.*the reference is eager",
    "explores uneven": "passed.*no variation was tried",
    **{f"right {model} training": PASSED for model in MODELS},
    **{f"wrong_graph {model} training": WRONG for model in MODELS},
    "wrong_graph ddp training": rf"(?s){WRONG}.*ranks \[0, 1\] failed",
}
ALONE = {"alone": PASSED, "alone wrong": WRONG_ON_ONE}
THOROUGH = {
    **{
        case: ending
        for model in MODELS
        for mode in ("training", "inference")
        for case, ending in (
            (f"right {model} {mode} inductor", "passed.*kernel_coverage=1"),
            (f"wrong_kernel {model} {mode}", WRONG_KERNEL),
            (f"wrong_kernel {model} {mode} unwatched", WRONG),
        )
    },
    "uneven_batches": r"passed.*notes=\[\]",
    "twin": "passed.*kernel_coverage=1",
    "explores": "passed.*variations tried",
    "explores wrong": f"{WRONG_ON_ONE}.*trigger: input 0 transposed",
    "draws": "passed.*own generator",
}


def run_ranks(folder, cases, ranks=2):
    """By case, how each rank ended."""
    command = [sys.executable, "-m", "tests.check.rank_cases", str(folder / "store")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for rank in range(ranks):
            with (folder / str(rank)).open("w") as output:
                arguments = [*command, str(rank), str(ranks), *cases]
                processes.append(
                    subprocess.Popen(arguments, cwd=CHECKOUT, env=environment, stdout=output)
                )
        assert [process.wait(timeout=900) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
            process.wait()
    outputs = ((folder / str(rank)).read_text().splitlines() for rank in range(ranks))
    endings = [dict(json.loads(line) for line in lines if line[:2] == '["') for lines in outputs]
    return {case: [each[case] for each in endings] for case in cases}


def assert_alike(endings, expected):
    assert all(re.match(expected, ending) for ending in endings), endings
    assert expected.startswith(PASSED) or len(set(endings)) == 1


def test_all_ranks_end_alike_and_one_may_check_alone(tmp_path):
    """It is one test, so that only one of pytest's workers starts the ranks."""
    quick = run_ranks(tmp_path, [*ALONE, *QUICK])
    for case, expected in QUICK.items():
        assert_alike(quick[case], expected)
    for case, expected in ALONE.items():
        assert re.match(expected, quick[case][1])


def test_nobody_is_waited_for_in_a_fake_process_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def model(x):
        distributed.all_reduce(x)
        return x.sin()

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert_compiles_accurately(model, (randn(3),), backend="eager")
    finally:
        distributed.destroy_process_group()


@pytest.mark.slow
def test_a_wrong_kernel_on_one_rank_fails_all_ranks(tmp_path):
    for case, endings in run_ranks(tmp_path, THOROUGH).items():
        assert_alike(endings, THOROUGH[case])


@pytest.mark.slow
def test_a_verdict_reaches_just_the_ranks_that_the_model_links(tmp_path):
    endings = run_ranks(tmp_path, ["in_pairs", "ddp_in_pairs", "in_a_grid"], ranks=4)
    assert_alike(endings["in_pairs"][:2], WRONG_ON_ONE)
    assert_alike(endings["in_pairs"][2:], PASSED)
    assert_alike(endings["ddp_in_pairs"][:2], WRONG)
    assert_alike(endings["ddp_in_pairs"][2:], PASSED)
    assert_alike(endings["in_a_grid"], WRONG_ON_ONE)


@pytest.mark.slow
def test_a_rank_that_never_comes_costs_one_timeout(tmp_path):
    ending = run_ranks(tmp_path, ["never_comes"])["never_comes"][0]
    assert re.match("RuntimeError: on rank 0, rank 1 did not answer .* of 3 s", ending)

"""The one call raises no false alarm on these, and leaves its caller's process as it found it."""

import logging
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.tensors.leaves import tensors_in, walk
from tests.checking import compiling, mlp, off_by_a_percent, randn


@pytest.mark.filterwarnings("ignore:NestedTensor does not implement")
def test_a_jagged_input():
    rows = torch.nested.nested_tensor([randn(3, 16), randn(5, 16)], layout=torch.jagged)
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    torch.compile(model, backend="eager")(rows)  # torch now caches its sizes on it.
    for mode in ("inference", "training"):
        passed = assert_compiles_accurately(model, (rows,), mode=mode)
        assert (passed.kernel_coverage, passed.notes) == (1, [])
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_compiles_accurately(model, (rows,), backend=off_by_a_percent)


def test_a_buffer_that_is_written_with_gradients_on():
    def forward_only(model, x):
        with torch.enable_grad():
            yield model(x)

    class Cached(nn.Linear):
        def forward(self, x):
            self.cache[:2] = super().forward(x)
            return self.cache.sin()

    model = Cached(8, 8)
    model.register_buffer("cache", torch.zeros(4, 8))
    assert_compiles_accurately(model, (randn(2, 8),), program=forward_only)


def yields_grad(model, x):
    yield torch.autograd.grad(model(x).sum(), x)


def yields_a_cleared_gradient(model, x):
    model(x).sum().backward()
    norm, x.grad = x.grad.norm(), None
    yield norm


def yields_a_direction(model, x):
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    yield gradient / gradient.norm()


def drops_its_gradient(model, x):
    output = model(x)
    torch.autograd.grad(output.sum(), x)
    yield output


def test_a_program_may_yield_its_gradients_but_not_drop_them():
    def run(program, fault=0.0):
        def model(x):
            return (x + (x - x.detach()) * fault * compiling()).sin()  # Only its gradient is off.

        inputs = (randn(16).requires_grad_(),)
        assert_compiles_accurately(model, inputs, mode="training", program=program, backend="eager")

    for program in (yields_grad, yields_a_cleared_gradient):
        run(program)
        with pytest.raises(AssertionError, match="fail_accuracy"):
            run(program, fault=0.01)
    run(yields_a_direction)
    with pytest.raises(AssertionError, match="training gave no gradient"):
        run(drops_its_gradient)


def test_large_integers_are_shown_whole():
    with pytest.raises(AssertionError, match=f"compiled {2**60 + 1}, eager {2**60},"):
        assert_compiles_accurately(
            lambda x: x + int(compiling()), (torch.tensor([2**60]),), backend="eager"
        )


def test_overlapping_calls_take_turns_and_leave_the_compiler_on():
    errors, graphs = [], []

    def run():
        try:
            assert_compiles_accurately(nn.Linear(8, 8), (randn(2, 8),), backend="eager")
        except BaseException as error:
            errors.append(error)

    for _ in range(3):
        threads = [threading.Thread(target=run) for _ in range(2)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(randn(2))
    assert graphs and not errors


def test_what_another_thread_builds_during_a_call_has_its_usual_dtype():
    built, seen = [], set()

    def build():
        built.extend([nn.Linear(2, 2).weight, torch.tensor(0.1), torch.arange(3) / 3])

    def build_in_a_thread(tensor):
        seen.add(tensor.dtype)
        thread = threading.Thread(target=build)
        thread.start()
        thread.join()
        return tensor.clone()

    pause = torch.library.custom_op(
        "harmless::pause", build_in_a_thread, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    pause.register_fake(torch.empty_like)
    assert_compiles_accurately(lambda x: pause(x.sin()).cos(), (randn(8),))
    assert seen == {torch.float32, torch.float64}
    assert {tensor.dtype for tensor in built} == {torch.float32}


def test_a_custom_operator_that_makes_tensors_of_the_default_dtype_runs_in_fp64():
    made = set()

    def project(x):
        rows = [torch.eye(8), torch.tensor([[0.1] * 8] * 8), torch.arange(64).view(8, 8) / 7]
        named = [torch.ones(1, dtype=torch.float32), torch.arange(2).float()]
        made.add((x.dtype, *{row.dtype for row in rows}, *{each.dtype for each in named}))
        return sum(x @ row for row in rows)

    operator = torch.library.custom_op(
        "harmless::project", project, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    passed = assert_compiles_accurately(lambda x: operator(x.sin()).cos(), (randn(4, 8),))
    assert passed.notes == []
    assert made == {(dtype, dtype, torch.float32) for dtype in (torch.float32, torch.float64)}


def test_a_repeated_call_adds_nothing_to_the_users_cache(tmp_path):
    def files():
        return {path for path in tmp_path.rglob("*") if path.is_file()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        assert_compiles_accurately(mlp(), (randn(4, 8),), mode="training")
        before = files()
        assert_compiles_accurately(mlp(), (randn(4, 8),), mode="training")
    assert before and files() == before


def test_the_root_loggers_handlers_get_no_trace_of_the_compiler():
    """pytest 9.2 also puts its handlers on loggers that do not propagate."""
    trace, records, handler = logging.getLogger("torch.__trace"), [], logging.Handler()
    handler.emit = records.append
    for logger in (logging.root, trace):
        logger.addHandler(handler)
    try:
        assert_compiles_accurately(mlp(), (randn(4, 8),), backend="aot_eager")
        assert handler in trace.handlers
    finally:
        for logger in (logging.root, trace):
            logger.removeHandler(handler)
    assert not [record for record in records if record.name == trace.name]


def test_a_call_that_passes_prints_no_traceback():
    script = """
import torch
from pytest_inductor_accuracy import assert_compiles_accurately

def model(x):
    print("a graph break")
    return (x.view(torch.int32) & 0x7FFF0000).view(torch.float32)

passed = assert_compiles_accurately(model, (torch.randn(8),), backend="aot_eager")
assert "the model cannot run wholly in fp64" in passed.notes[0]
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert 'File "' not in ran.stderr


class Node:
    def __init__(self, value):
        self.value = value


def linked(x, count=40):
    nodes = [Node(x * n) for n in range(count)]
    for node in nodes:
        node.others = list(nodes)
    return nodes


def test_outputs_that_refer_to_each_other_are_each_compared_once():
    started = time.monotonic()
    assert len(list(tensors_in(linked(randn(2))))) == 40
    doubled = [randn(2)]
    for _ in range(60):
        doubled = [doubled, doubled]
    assert 0 < len(list(walk(doubled, ""))) < 10_000
    assert time.monotonic() - started < 5
    with pytest.raises(AssertionError, match="fail_accuracy"):
        assert_compiles_accurately(lambda x: linked(x, 14), (randn(4),), backend=off_by_a_percent)


def test_a_container_that_is_returned_twice_reads_like_two_copies():
    part = {"logits": [randn(2)]}
    paths = [[path for path, _ in walk([part, other], "")] for other in (part, dict(part))]
    assert paths[0] == paths[1]


@pytest.mark.parametrize(
    "cast",
    [
        lambda y, x: y.to(torch.bfloat16),
        lambda y, x: y.to(x),
        lambda y, x: y.type_as(x),
        lambda y, x: y.softmax(1, torch.bfloat16),
    ],
    ids=["dtype", "other", "type_as", "softmax"],
)
def test_a_cast_in_inference_mode_is_no_wrong_rewrite(cast):
    @torch.inference_mode()
    def model(x):
        return cast(x.float().sin(), x).cos()

    assert assert_compiles_accurately(model, (randn(40, 64).bfloat16(),)).notes == []


def test_a_gradient_that_cancels_in_the_models_own_float64_is_no_wrong_rewrite():
    def model(x):
        return x.softmax(-1, torch.float64).sum(-1)

    passed = assert_compiles_accurately(model, (randn(37, 37).requires_grad_(),), mode="training")
    assert passed.kernel_coverage == 1 and not any("rewrites" in note for note in passed.notes)


def test_a_dropout_of_everything_does_not_shift_the_later_draws():
    def model(x):
        return nn.functional.dropout(x, 1.0) + nn.functional.dropout(x, 0.5)

    assert assert_compiles_accurately(model, (randn(8, 37),)).resolution < 1e-4


def test_fresh_integers_without_an_element_cost_no_coverage():
    def model(x):
        return x.sin() + torch.empty(0, dtype=torch.uint8).sum()

    assert assert_compiles_accurately(model, (randn(8, 37).bfloat16(),)).kernel_coverage == 1

"""On a torch that differs from those we know, no cell passes on less, or blames the compiler."""

import contextlib
import dataclasses
import inspect
from unittest import mock

import pytest
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.graph import GraphLowering

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check import proof
from pytest_inductor_accuracy.child import main
from pytest_inductor_accuracy.compiler import claims, cpp_builds
from pytest_inductor_accuracy.compiler.patches import Patch
from pytest_inductor_accuracy.compiler.patching import Need, private
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.errors import BrokenEnvironment, Misfit
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.kernels import wrapper
from pytest_inductor_accuracy.kernels.planning.recording import Recording
from pytest_inductor_accuracy.kernels.watching import memory
from pytest_inductor_accuracy.kernels.watching.tally import Tally
from pytest_inductor_accuracy.kernels.watching.watch import Watch
from tests.checking import mlp, randn
from tests.conftest import NO_PROBES

# In float32 a pass needs no coverage, so only the proof stands between a misfit and a pass.
MODEL = """
import torch
from pytest_inductor_accuracy import Workload, accuracy_model

@accuracy_model
def net():
    layers = torch.nn.Conv2d(3, 8, 1), torch.nn.ReLU(), torch.nn.Softmax(1)
    return Workload(torch.nn.Sequential(*layers), (torch.randn(2, 3, 4, 4),))
"""
VALIDATION = {"fx.experimental._config.translation_validation": True}
# The cell that needs each of these patches. For the others, it is the plainest one.
CELLS = {
    Patch.APPLY_PATTERN: {"freezing": True},
    Patch.FREEZE: {"freezing": True},
    Patch.INDUCTOR_BACKEND: {"backend": "aot_eager"},
    Patch.NAMED_BACKEND: {"backend": "aot_eager"},
    Patch.GUARD_TEXT: {"backend": "aot_eager", "shape": "dynamic"},
    Patch.BUILD_PACKAGE: {"wrapper": "aoti"},
    Patch.BUILD_WRAPPER: {"wrapper": "cpp"},
}
NEW_NAME = "as_it_is_now_called"


def stored(patch):
    return inspect.getattr_static(private(patch.owner), patch.attribute)


@contextlib.contextmanager
def renamed(patch):
    """torch works as before, and has nothing under the name that we look for."""
    with mock.patch.dict(vars(patch), attribute=NEW_NAME):
        yield


@contextlib.contextmanager
def left_behind(patch):
    """The name that we look for is still there, but torch no longer calls it."""
    owner = private(patch.owner)
    with mock.patch.object(owner, NEW_NAME, stored(patch), create=True), renamed(patch):
        yield


@contextlib.contextmanager
def with_another_signature(patch):
    """torch passes one more argument ahead of the others, and no parameter keeps its name."""
    owner, old = private(patch.owner), stored(patch)
    kind = type(old) if isinstance(old, staticmethod | classmethod) else lambda function: function
    bound = int(isinstance(owner, type) and not isinstance(old, staticmethod))
    function = getattr(old, "__func__", old) or (lambda *args: None)

    def changed(*args, **kwargs):
        return function(*args[:bound], *args[bound + 1 :], **kwargs)

    def as_torch_calls_it(*args, **kwargs):
        now = inspect.getattr_static(owner, NEW_NAME)
        call = getattr(now, "__func__", now) or changed
        return call(*args[:bound], object(), *args[bound:], **kwargs)

    with (
        mock.patch.object(owner, NEW_NAME, kind(changed), create=True),
        mock.patch.object(owner, patch.attribute, kind(as_torch_calls_it)),
        renamed(patch),
    ):
        yield


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Does a child's whole task in this process, and undoes the patches that a child keeps."""
    file = tmp_path / "model_for_test_fit.py"
    file.write_text(MODEL)

    def run(change=None, torch_config=None, **settings):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        job = Job(
            Cell(file.name, "net", Configuration(**settings)),
            file=str(file),
            module=file.stem,
            torch_config=torch_config or {},
            proofs=str(folder),
        )
        cpp_builds.build_atomically.cache_clear()
        with contextlib.ExitStack() as undo:
            for patch in filter(lambda each: each.exists, Patch):
                undo.enter_context(patch.replaced_by(stored(patch)))
            undo.enter_context(change or contextlib.nullcontext())
            try:
                return Result.from_dict(main._check(folder, job.to_dict()))
            except BrokenEnvironment as error:
                return Result(Status.INFRA_ERROR, str(error))

    yield run
    cpp_builds.build_atomically.cache_clear()


def changes():
    for patch in Patch:
        yield pytest.param(patch, renamed, id=f"{patch.name}-renamed")
        if patch not in (Patch.GRAPH_NUMBERS, Patch.SEED_RULE):  # Those are no functions.
            yield pytest.param(patch, with_another_signature, id=f"{patch.name}-signature")
        if patch.loss.need is Need.KERNEL_CHECK or patch is Patch.COMPILE_GRAPH:
            yield pytest.param(patch, left_behind, id=f"{patch.name}-left_behind")


@pytest.mark.parametrize(("patch", "change"), list(changes()))
def test_a_change_to_what_we_patch_costs_no_checking_and_blames_no_compiler(
    run_cell, patch, change
):
    if not patch.exists:
        pytest.skip("this torch has it only with Z3")
    validation = VALIDATION if patch is Patch.GUARD_TEXT else None
    result = run_cell(change(patch), validation, **CELLS.get(patch, {}))
    if result.status is Status.PASS:
        assert result.kernel_coverage == (None if "backend" in CELLS.get(patch, {}) else 1)
        assert not [note for note in result.notes if "not checked" in note]
    else:
        assert result.status is Status.INFRA_ERROR, result.reason
    if change is renamed and patch.loss.need is not Need.ONE_FEATURE:
        assert f"it has no {patch.owner}.{NEW_NAME}" in result.reason
        assert patch.purpose in result.reason and patch.loss.what in result.reason


def test_an_optional_feature_that_does_not_fit_stops_only_its_own_cells(run_cell):
    assert run_cell(renamed(Patch.FREEZE)).status is Status.PASS
    assert run_cell(renamed(Patch.FREEZE), freezing=True).status is Status.INFRA_ERROR
    with (
        renamed(Patch.REPLAY),
        pytest.raises(Misfit, match="CUDAGraphTreeManager"),
        claims.counting(Configuration(cudagraphs=True)),
    ):
        pass


def test_a_parameter_that_we_do_not_read_may_come_or_move():
    def run_node(self, hint, n, *, strict=False):
        return hint, n, strict

    with (
        mock.patch.object(GraphLowering, "run_node", run_node),
        Patch.LOWER_NODE.hooked_by(lambda original, graph, node: (node, original())),
    ):
        called = GraphLowering.run_node(None, "hint", "node", strict=True)
    assert called == ("node", ("hint", "node", True))


@pytest.fixture
def fresh_process(monkeypatch):
    monkeypatch.setattr(proof, "_IN_THIS_PROCESS", proof.Proofs())


def one_call(**keywords):
    return assert_compiles_accurately(mlp(), (randn(4, 8),), **keywords)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "words"),
    [
        (Tally, "judge_call", lambda *args, **kwargs: None, "did not catch a wrong value"),
        (memory, "trespass", lambda value: None, "did not catch a stray write"),
        (wrapper, "_allocates", lambda value: False, "no guard zones"),
    ],
)
def test_a_check_that_has_gone_blind_is_found_out(fresh_process, owner, name, replacement, words):
    with mock.patch.object(owner, name, replacement):
        with pytest.raises(RuntimeError, match=f"does not fit the installed torch.*{words}"):
            one_call()
        assert one_call(kernel_check=False).kernel_coverage is None


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((Watch, name) for name in ("_take_inputs", "_inspect_guards", "_keep_results", "_judge")),
        *((Recording, name) for name in ("node_lowered", "call_starts", "wrapper_written")),
        (wrapper, "_add_reports"),
    ],
)
def test_a_check_that_breaks_after_its_proof_gives_no_pass(owner, name):
    assert one_call().kernel_coverage == 1
    with (
        mock.patch.object(owner, name, side_effect=KeyError("planted")),
        pytest.raises(RuntimeError, match="planted"),
    ):
        one_call()


def test_a_name_that_only_some_graphs_need_is_a_misfit_too(monkeypatch):
    hidden = type(ir)(ir.__name__)
    vars(hidden).update({name: value for name, value in vars(ir).items() if name != "Scatter"})
    monkeypatch.setattr("pytest_inductor_accuracy.kernels.planning.holders.ir", hidden)
    assert one_call().kernel_coverage == 1
    with pytest.raises(RuntimeError, match=r"does not fit.*Scatter"):
        assert_compiles_accurately(torch.nn.Conv2d(3, 8, 3), (randn(2, 3, 8, 8),))


def test_the_proof_is_made_once_and_never_runs_the_users_passes(fresh_process):
    graphs = []
    with (
        mock.patch.object(proof, "_prove", wraps=proof._prove) as prove,
        config.patch(post_grad_custom_post_pass=graphs.append),
    ):
        one_call()
        one_call()
    assert (prove.call_count, len(graphs)) == (1, 2)


def test_a_compiler_that_fails_on_the_tiny_kernel_is_still_blamed_and_gets_no_pass(fresh_process):
    def broken(x):
        raise ValueError("no negation today")

    with mock.patch.dict(lowering.lowerings, {torch.ops.aten.neg.default: broken}):
        with pytest.raises(AssertionError, match=r"^fail_to_run"):
            assert_compiles_accurately(torch.neg, (randn(9),))
        with pytest.raises(AssertionError, match=r"^unchecked: .*no negation today"):
            one_call()


RENAMES_ON_IMPORT = """
import importlib.util, sys

class Renaming:
    def find_spec(self, name, path, target=None):
        if name != "torch._inductor.scheduler":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        source = spec.loader.get_source(name).replace("codegen_extern_call", "write_extern_call")
        spec.loader.get_code = lambda name: compile(source, spec.origin, "exec")
        return spec

sys.meta_path.insert(0, Renaming())
"""


def test_a_run_on_a_torch_that_does_not_fit_is_one_usage_error_and_no_bad_commit(project):
    project.write("new_torch/sitecustomize.py", RENAMES_ON_IMPORT)
    project.environment["PYTHONPATH"] = str(project.folder / "new_torch")
    file = project.write("test_net.py", MODEL).name
    cell = f"{file}::net::inference-float32-static-default-cpu"
    run = project.run(cell, "--update-expected")
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert (
        run.output.count("it has no torch._inductor.scheduler.Scheduler.codegen_extern_call") == 1
    )
    assert "--no-kernel-check" in run.output
    assert not (project.folder / "expected").exists()
    assert project.run(cell, "--no-kernel-check").code == 0
    project.environment |= NO_PROBES
    assert project.command("bisect", cell).code == 125


def test_the_proof_on_disk_serves_one_install_of_torch(tmp_path):
    from pytest_inductor_accuracy.child.disk_proofs import DiskProofs
    from pytest_inductor_accuracy.core.claim import Claim

    claim = Claim("cpu", uses_inductor=True, checks_kernels=True, training=False)
    with mock.patch.object(proof, "_prove", wraps=proof._prove) as prove:
        for _ in range(2):
            assert DiskProofs(tmp_path, {}).require(claim) is None
        assert prove.call_count == 1
        with mock.patch.object(torch.version, "git_version", "another"):
            DiskProofs(tmp_path, {}).require(claim)
        DiskProofs(tmp_path, {}).require(dataclasses.replace(claim, checks_kernels=False))
        assert prove.call_count == 3

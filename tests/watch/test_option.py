"""`pytest --watch-compiled`, on a project whose tests know nothing of it."""

from tests.conftest import CHECKOUT, QUICK

TESTS = """
    import unittest
    import pytest, torch
    from tests.check.faults import wrong_lowering
    from tests.watch.jobs import Net, train

    pytestmark = pytest.mark.xdist_group("one")

    @pytest.fixture(scope="module")
    def compiled():
        compiled = torch.compile(torch.tanh)
        compiled(torch.randn(5))
        return compiled

    def test_compiled_in_a_fixture(compiled):
        pass

    def test_compiled_for_an_earlier_test(compiled):
        compiled(torch.randn(5))

    def test_another_backend():
        train(backend="eager")

    def test_its_own_failure():
        train()
        assert 1 == 2

    class Case(unittest.TestCase):
        def test_wrong_kernel(self):
            torch.compiler.reset()
            with wrong_lowering(torch.ops.aten.tanh.default):
                train()

    def test_after_it():
        torch.compiler.reset()
        train()
"""


def test_only_a_wrong_kernel_changes_an_outcome_under_xdist(project):
    project.write("test_lib.py", TESTS)
    options = ["--watch-compiled", "-n1", "-rA", "--results-dir=out"]
    run = project.run(*options, PYTHONPATH=str(CHECKOUT))
    assert run.code == 1 and "2 failed, 4 passed" in run.output
    assert "FAILED test_lib.py::Case::test_wrong_kernel" in run.output
    assert "operators: aten.tanh" in run.output and "script for the kernel: " in run.output
    assert "5 tests called kernels of torch.compile; 100% of " in run.output
    assert {name: record["status"] for name, record in run.by_model.items()} == {
        "test_compiled_in_a_fixture": "pass",
        "test_compiled_for_an_earlier_test": "pass",
        "test_its_own_failure": "pass",
        "Case::test_wrong_kernel": "fail_accuracy",
        "test_after_it": "pass",
    }
    assert (project.folder / "out/report.html").is_file()


def test_it_switches_no_suite_on_and_imports_no_torch(project):
    project.write("test_lib.py", "import sys\ndef test_it(): assert 'torch' not in sys.modules")
    run = project.run("--watch-compiled", "--results-dir=out")
    assert run.code == 0 and "1 passed" in run.output and "0 tests called kernels" in run.output


def test_cells_beside_it_have_a_folder_of_their_own(project):
    name = project.models("@accuracy_model\ndef test_model(): return simple()")
    run = project.run(name, "--watch-compiled", "--results-dir=out", *QUICK)
    assert run.code == 0 and project.report("out/cells").code == 0


def test_a_torch_that_does_not_fit_fails_the_run_and_no_test(project):
    project.write(
        "test_lib.py",
        """
        import torch
        from torch._inductor.output_code import CompiledFxGraph
        del CompiledFxGraph.after_deserialization

        def test_it():
            torch.compile(torch.tanh, backend="eager")(torch.randn(5))
        """,
    )
    run = project.run("--watch-compiled", "-n1")
    assert run.code == 1 and "1 passed" in run.output
    assert "does not fit the installed torch" in run.output


def test_a_finding_is_cut_down_to_a_script_in_a_test_and_in_a_block(project):
    tests = """
    import pytest, torch, torch._inductor.config
    from pytest_inductor_accuracy import watch_compiled

    torch._inductor.config.cpp.inject_relu_bug_TESTING_ONLY = "accuracy"

    def test_plain():
        torch.compile(torch.relu)(torch.randn(2))

    def test_block():
        with watch_compiled(diagnose=True):
            torch.compile(torch.relu)(torch.randn(2))
    """
    file = project.write("test_lib.py", tests)
    for name, options in (("plain", ["--watch-compiled", "--diagnose"]), ("block", [])):
        run = project.run(f"{file}::test_{name}", *options)
        assert "1 failed" in run.output and "script (fails by itself): " in run.output

"""Whatever a model prints or raises stays text, and stays small."""

import sys

import pytest

from tests.conftest import QUICK

TRICKS = (
    r"first \x1b[2J\x1b]0;title\x07 ##[error]a\n::error::b\r::stop-commands::c\n  ::add-mask::d"
)
TRICKY_MODELS = f"""
    TRICKS = "{TRICKS}"

    @accuracy_model
    def raises():
        print(TRICKS)
        raise ValueError(TRICKS)

    @accuracy_model
    def skips(): pytest.skip(TRICKS)

    @accuracy_model(multiplier=5, reason=TRICKS)
    def passes(): return simple()

    @accuracy_model
    def misnamed(): raise ValueError(os.fsdecode(b"caf\\xe9.bin") + " is empty")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="file names are Unicode there")
@pytest.mark.parametrize("options", [(), ("--update-expected",)])
def test_no_escape_code_or_ci_command_reaches_the_terminal(project, options):
    file = project.models(TRICKY_MODELS)
    run = project.run(file, *QUICK, "-n2", "-rA", "--results-dir=out", "--junitxml=j.xml", *options)
    assert run.code == (0 if options else 1)
    assert run.by_model["misnamed"]["status"] == "model_fail_to_load"
    assert "caf\\udce9.bin is empty" in run.output
    markdown = (project.folder / "out/report.md").read_text()
    assert "\x1b" not in markdown
    for output in (run.output, project.report("out").output):
        assert "add-mask::d" in output
        assert not {"\x1b", "\x07"} & set(output) and "##[" not in output
        assert not [line for line in output.splitlines() if line.lstrip().startswith("::")]
    if options:
        assert "2 xfailed" in project.run(file, *QUICK).output


def test_a_huge_error_and_an_endless_log_are_cut(project):
    file = project.models("""
        @accuracy_model
        def wordy(): raise ValueError("start" + " " * 20_000_000 + "end")

        @accuracy_model
        def wordy_skip(): pytest.skip("x" * 20_000_000)

        @accuracy_model
        def noisy():
            import pathlib
            for _ in range(500):
                print("x" * 100_000)
            logs = pathlib.Path(os.environ["TMPDIR"]).glob("inductor-accuracy-*/*/log")
            print("bytes on disk:", sum(log.stat().st_size for log in logs))
            return simple()
    """)
    (project.folder / "tmp").mkdir()
    run = project.run(file, *QUICK, "--results-dir=out", TMPDIR=str(project.folder / "tmp"))
    detail = run.by_model["wordy"]["detail"]
    assert "ValueError: start" in detail and detail.endswith("end") and "left out" in detail
    assert (project.folder / "out/results.jsonl").stat().st_size < 200_000
    log = next(project.folder.glob("out/cell-logs/*/noisy/*.log")).read_text()
    assert 0 < int(log.rpartition("bytes on disk:")[2].split()[0]) < 4 << 20

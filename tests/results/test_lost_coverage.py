"""How the status `unchecked`, and a fall in kernel coverage, show in rows and reports."""

import pytest

from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.expectations.update import update_expectations
from tests.conftest import CHECKOUT, NO_PROBES
from tests.records import record, save
from tests.results.test_history import on_commit, outline, printed
from tests.results.test_updates import outcome

TOO_FEW = "only {}% of the calls of generated kernels were checked".format


def test_unchecked_fails_until_a_row_expects_it(tmp_path):
    first, later = (record("net", "unchecked", TOO_FEW(share)) for share in (0, 50))
    assert outcome(tmp_path, first) == "failed"
    update_expectations([tmp_path], [first])
    assert (outcome(tmp_path, later), outcome(tmp_path, record("net"))) == ("xfailed", "failed")


@pytest.mark.parametrize(
    ("now", "shown"), [(0.6, "100% -> 60%"), (None, "100% -> 0%"), (0.995, "")]
)
def test_a_fall_in_coverage_shows_against_the_baseline(tmp_path, capsys, now, shown):
    old = save(tmp_path / "old", record("net", kernel_coverage=1.0))
    new = save(tmp_path / "new", record("net", kernel_coverage=now))
    main(["report", str(new), f"--baseline={old}"])
    for text in (capsys.readouterr().out, (new / "report.md").read_text()):
        assert ("kernel coverage that fell" in text.lower()) == bool(shown) and shown in text
    assert ('"kernel coverage fell","cells"' in (new / "report.html").read_text()) == bool(shown)


def test_the_history_dates_a_fall_in_coverage(tmp_path, capsys):
    for night, shares in enumerate([(1, 1), (1, 0.6), (0.6, 1), (0.6, 1)]):
        cells = zip(("fell", "recovered"), shares, strict=True)
        records = (record(n, kernel_coverage=s, platform=on_commit(night)) for n, s in cells)
        save(tmp_path / f"night-{night}", *records)
    assert outline(tmp_path) == [("kernel coverage fell", 2, ["fell"])]
    text = printed(capsys, tmp_path)
    assert "from 100% to 60%" in text and "git log --oneline c0ffee1..c0ffee2" in text


@pytest.mark.parametrize(
    ("status", "command"),
    [("unchecked", None), ("crash", "bisect timm"), ("eager_1st_run_fail", "bisect --any-failure")],
)
def test_the_history_never_bisects_for_lost_checking(tmp_path, capsys, status, command):
    for night, each in enumerate(["pass", status]):
        save(tmp_path / str(night), record("net", each, "why", platform=on_commit(night)))
    text = printed(capsys, tmp_path)
    assert ("git bisect" in text) == bool(command)
    if command:
        assert f"inductor-accuracy {command}" in text and "setup.py" not in text
        assert "git submodule update --init --recursive && python -m pip install" in text


def test_a_bisection_skips_an_unchecked_cell_and_can_follow_a_failure_of_eager(project):
    file = project.models(
        """
    @accuracy_model(multiplier=1e9)
    def blind(): return simple()

    @accuracy_model
    def broken(): raise ValueError
    """
    )
    project.environment |= NO_PROBES
    cell = f"{file}::{{}}::inference-float32-static-default-cpu-backend_eager".format
    blind = project.command("bisect", "--any-failure", cell("blind"))
    assert (blind.code, blind.output.splitlines()[-1]) == (125, "cannot be judged: unchecked")
    assert project.command("bisect", "--any-failure", cell("broken")).code == 1
    assert project.command("bisect", cell("broken")).code == 125


def test_each_shipped_failure_of_a_built_in_model_has_its_cause():
    from pytest_inductor_accuracy.core.suites import SUITES
    from pytest_inductor_accuracy.expectations.sheet import Place, Sheet

    sheets = [Sheet(Place(f)) for s in SUITES for f in (CHECKOUT / "expected" / s).glob("*.csv")]
    rows = [sheet.expectation(row, "accuracy") for sheet in sheets for row in sheet.table.rows]
    failures = [row for row in rows if row.text != "pass"]
    assert failures and not [row.origin for row in failures if not row.causes]

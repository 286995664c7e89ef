"""Files that a released version wrote must open whole.

tests/released/<commit>/ is the unedited output of real runs of that commit.

For 71b5975, those are the runs of tests/failing_models.py with --update-expected, and a `later` one
in which a model has a new graph break. tests/plugin/test_causes.py runs the same models again.

For a3c8df6, `first` ran five small
models and one of TorchBench's, with --confirm, --diagnose and --update-expected, and so wrote
`expected`. `second` is shard 1/2 of a later run against those rows.
"""

import json
import shutil

import pytest

from pytest_inductor_accuracy.cli import main
from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.signatures import failure_cause
from pytest_inductor_accuracy.expectations import mirror
from pytest_inductor_accuracy.expectations.judge import judge
from pytest_inductor_accuracy.expectations.lookup import ExpectedFolder
from pytest_inductor_accuracy.expectations.platforms import read_platforms
from pytest_inductor_accuracy.expectations.update import update_expectations
from pytest_inductor_accuracy.results.run_plan import read_plan
from pytest_inductor_accuracy.results.saved import read_records
from tests import failing_models
from tests.conftest import CHECKOUT
from tests.records import PLATFORM, record

CSV = "expected/test_models/inference-float32-static-default-cpu-backend_eager.csv"
RUNS = [
    "a3c8df6/first",
    "a3c8df6/second",
    *(f"71b5975/{run}" for run in [*failing_models.RUNS, "later"]),
]


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(CHECKOUT / "tests/released/a3c8df6", tmp_path / "released")


def by_model(folder):
    return {each.cell.model: each for each in read_records(folder).values()}


@pytest.mark.parametrize("run", RUNS)
def test_every_stored_field_is_read_and_would_be_written_alike(run):
    released = CHECKOUT / "tests/released"
    lines = (released / run / "results.jsonl").read_text().splitlines()
    records = read_records(released / run)
    assert len(records) == len(lines) >= (3 if run.startswith("a3c8df6") else 1)
    for stored in map(json.loads, lines):
        assert json.loads(records[stored["id"]].to_json()).items() >= stored.items()
    stored_plan = json.loads((released / run / "plan.json").read_text())
    assert stored_plan.pop("format_version") == 1
    assert read_plan(released / run).to_dict().items() >= stored_plan.items()


def test_stored_values_keep_their_meaning(released):
    records = by_model(released / "first")
    assert records["not_a_number"].result.margin == float("inf")
    assert records["wrong"].result.diagnosis.stage == "Dynamo"
    assert records["unbuilt"].result.steadiness == "steady: model_fail_to_load in 2 of 2 runs"
    assert records["moco"].checkout.endswith("benchmark")


def test_stored_results_match_their_stored_causes_and_change_no_row(tmp_path):
    released = shutil.copytree(CHECKOUT / "tests/released/71b5975", tmp_path / "released")
    folder = ExpectedFolder(released / "expected")
    records = [each for run in failing_models.RUNS for each in by_model(released / run).values()]
    failures = [each for each in records if each.result.status != "pass"]
    assert len(failures) == 42
    for each in failures:
        assert folder.find(each.cell, each.platform).causes == (failure_cause(each.result),)
    assert update_expectations([released / "expected"], records).changes == []


def test_what_was_stored_in_words_is_read_as_data():
    records = by_model(CHECKOUT / "tests/released/71b5975/plain")
    assert [each.kind for each in records["plain_only_integers"].result.cautions] == ["weak"]
    assert [each.kind for each in records["plain_mostly_eager"].result.cautions] == ["mostly eager"]
    later = by_model(CHECKOUT / "tests/released/71b5975/later")["plain_right"]
    assert later.fails_by_counts and later.changed_counts == ["graph_breaks"]


def test_the_command_reports_on_stored_results(released, capsys):
    assert main(["report", str(released / "second"), f"--baseline={released / 'first'}"]) == 1
    printed = capsys.readouterr().out
    assert "all of shard 2/2" in printed
    assert "0 newly failing, 0 fixed, 3 still failing" in printed


def test_stored_rows_bind_on_the_platform_in_the_file_beside_them(released, tmp_path):
    (released / "expected/ADVISORY").touch()
    sent_to_a_worker = mirror.unpack(mirror.pack(released / "expected"), tmp_path / "worker")
    records = by_model(released / "first")
    for folder in map(ExpectedFolder, (released / "expected", sent_to_a_worker)):
        for model in ("right", "wrong", "not_a_number", "unbuilt"):
            each = records[model]
            row = folder.find(each.cell, each.platform)
            assert (row.text, row.advisory) == (each.result.status, "")
            assert judge(each.result, row, "strict").outcome == each.outcome
            assert folder.find(each.cell, {**each.platform, "torch": "3"}).advisory


def test_an_update_that_changes_nothing_leaves_stored_files_as_they_are(released):
    def contents():
        return {path: path.read_bytes() for path in (released / CSV).parent.iterdir()}

    before = contents()
    assert main(["update", str(released / "first"), f"--expected-dir={released}/expected"]) == 0
    assert contents() == before


def test_an_update_moves_a_files_platforms_into_the_folders_and_loses_none(released, tmp_path):
    csv = released / CSV
    before, older_file = read_platforms(csv), csv.with_suffix(".platform.json").read_bytes()
    own = {"suite": "test_models.py", "config": {"backend": "eager"}}
    other_file = record("right", suite="test_models.py")
    update = update_expectations([released / "expected"], [record("right", **own), other_file])
    assert not update.refusals
    assert [path.name for path in csv.parent.glob("*.json")] == ["platforms.json"]
    assert len(before) == 4 and read_platforms(csv) == before | {"right": PLATFORM}
    sent = mirror.unpack(mirror.pack(released / "expected"), tmp_path / "worker/expected")
    assert read_platforms(sent.parent / CSV) == read_platforms(csv)

    # A colleague with the older release records the rows again.
    csv.with_suffix(".platform.json").write_bytes(older_file)
    assert read_platforms(csv) == before
    assert read_platforms(csv.with_name(f"{other_file.cell.config.name}.csv")) == {
        "right": PLATFORM
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"recorded_with": [,]}', ":2: "),
        ('{"recorded_with": [{"platform": {}, "files": {"a.csv": "net"}}]}', "files"),
        ('{"format_version": 2, "recorded_with": []}', "newer"),
    ],
)
def test_a_malformed_platforms_file_is_named(tmp_path, text, message):
    (tmp_path / "platforms.json").write_text(text)
    with pytest.raises(InputError, match=rf"platforms\.json.*{message}"):
        read_platforms(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "key"), [("platforms.json", "files"), ("a.platform.json", "models")]
)
def test_a_platform_that_lists_no_rows_is_refused(tmp_path, name, key):
    (tmp_path / name).write_text('{"recorded_with": [{"platform": {}}]}')
    with pytest.raises(InputError, match=f"{name}.*{key}"):
        read_platforms(tmp_path / "a.csv")

"""The benchmark of cost counts each cell once, and compares only runs that did the same work."""

from collections import Counter

from benchmarks.cost import Table, statuses
from benchmarks.metering import Cost
from pytest_inductor_accuracy.results.upstream_csv import write_upstream_csvs
from tests.records import record, save


def test_each_status_counts_once(tmp_path):
    records = [record("one"), record("other", "crash")]
    write_upstream_csvs(save(tmp_path / "results", *records), records)
    assert statuses(tmp_path) == {"pass": 1, "crash": 1}


def test_there_is_no_ratio_beside_a_run_that_lost_a_cell(capsys):
    def share_of_cpu(*first):
        table = Table(cells=2)
        table.add("baseline", "cold", Cost(10, 10, 0), Counter(first))
        table.add("strict", "cold", Cost(5, 5, 0), Counter(["pass", "pass"]))
        return capsys.readouterr().out.splitlines()[-1].split(" | ")[-2]

    assert share_of_cpu("pass", "pass") == "0.50"
    assert share_of_cpu("pass", "model_fail_to_load") == share_of_cpu("pass") == "none"

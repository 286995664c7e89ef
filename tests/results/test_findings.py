"""Causes, and the comparison with a baseline."""

import pytest

from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.result import Diagnosis
from pytest_inductor_accuracy.reports.terminal import summary
from pytest_inductor_accuracy.results.baseline import read_baseline
from pytest_inductor_accuracy.results.causes import group_by_cause
from pytest_inductor_accuracy.results.findings import Findings
from tests.records import PLATFORM, record, save

UPSTREAM_HEADER = "dev,name,batch_size,accuracy\n"


def count_causes(*reasons, status="fail_to_run"):
    return len(group_by_cause(record(f"net{n}", status, text) for n, text in enumerate(reasons)))


def changes(findings):
    groups = findings.comparison.groups
    return {name: [change.cell_id for change in group] for name, group in groups.items() if group}


@pytest.mark.parametrize(
    "reasons",
    [
        ("OSError: /tmp/a/x1.so is broken", r"OSError: C:\cache\b\y2.so is broken"),
        ("RuntimeError: buf12 has size [4, 96]", "RuntimeError: buf7 has size [s0, 3, 5]"),
        ("TypeError: <Node at 0x7f3a> in add_12", "TypeError: <Node at 0x55e0> in add"),
        ("ValueError: in cpp_fused_add_mul_3", "ValueError: in cpp_fused_relu_0"),
        ("ValueError: net0 cannot be traced", "ValueError: net1 cannot be traced"),
    ],
)
def test_particulars_do_not_split_a_cause(reasons):
    assert count_causes(*reasons) == 1


@pytest.mark.parametrize(
    "reasons",
    [
        ("TypeError: no kernel for float16", "TypeError: no kernel for float64"),
        ("RuntimeError: aten.conv2d is missing", "RuntimeError: aten.conv3d is missing"),
    ],
)
def test_other_errors_are_other_causes(reasons):
    assert count_causes(*reasons) == 2


def test_wrong_values_group_by_the_kind_of_tensor():
    said = "{} is off by {} of its RMS, 31 times its limit, on call {}".format
    outputs = said("output['logits']", 0.1, 1), said("output", 2e-3, 2)
    assert count_causes(*outputs, status="fail_accuracy") == 1
    assert count_causes(*outputs, said("model.fc.bias.grad", 1, 1), status="fail_accuracy") == 2


def test_diagnosed_wrong_values_group_by_stage():
    failures = [
        record(name, "fail_accuracy", "output is off", diagnosis=Diagnosis(f"a lowering: {node}"))
        for name, node in (("x", "relu_3"), ("y", "relu"), ("z", "atan2"))
    ]
    assert [cause.models for cause in group_by_cause(failures)] == [["x", "y"], ["z"]]


def test_a_bare_assertion_is_told_by_where_it_was_raised():
    failures = [
        record(name, "fail_to_run", "AssertionError", detail=f'  File "/t/ir.py", line 3, in {at}')
        for name, at in (("x", "realize"), ("y", "realize"), ("z", "decide_layout"))
    ]
    assert [cause.models for cause in group_by_cause(failures)] == [["x", "y"], ["z"]]


def test_the_summary_keeps_the_environment_apart_and_points_out_weak_passes():
    findings = Findings(
        [
            record("wrong", "fail_to_run", "TypeError: \x1b[2Jno"),
            record("offline", "infra_error", "no such host"),
            record("near", margin=0.93),
            record("blurred", margin=0.1, resolution=0.5),
        ]
    )
    text = "\n".join(summary(findings))
    assert "1 cause:\n  1. fail_to_run: TypeError:  [2Jno" in text
    assert "faults of the environment:\n  1. infra_error: no such host" in text
    assert "passed close to the limit:\n  timm::near::" in text
    assert "poor resolution:\n  timm::blurred::" in text


def test_a_baseline_sorts_cells_and_shows_what_differs(tmp_path):
    before = [
        record("broke"),
        record("mended", "crash"),
        record("stuck", "timeout"),
        record("gone"),
        record("offline"),
        record("drifts", error=1e-7, noise=1e-7),
        record("steady", error=1e-7, noise=1e-7),
    ]
    now = [
        record("broke", "fail_accuracy"),
        record("mended"),
        record("stuck", "crash"),
        record("fresh"),
        record("offline", "infra_error"),
        record("drifts", error=2e-6),
        record("steady", error=2e-7),
    ]
    baseline = read_baseline(save(tmp_path / "old", *before))
    findings = Findings(now, baseline=baseline)
    models = {name: [id.split("::")[1] for id in ids] for name, ids in changes(findings).items()}
    assert models == {
        "newly failing": ["broke"],
        "fixed": ["mended"],
        "still failing": ["stuck"],
        "new": ["fresh"],
        "missing": ["offline", "gone"],
    }
    assert [change.cell_id for change in findings.comparison.grown] == [now[5].cell.id]

    upgraded = Findings([record("gone", platform=PLATFORM | {"torch": "2.15"})], baseline=baseline)
    assert "the environments differ:\n  torch: 2.14.1 -> 2.15" in "\n".join(summary(upgraded))


def test_upstreams_results_serve_as_a_baseline(tmp_path):
    (tmp_path / "inductor_timm_models_amp_inference_cpu_accuracy.csv").write_text(
        UPSTREAM_HEADER
        + "cpu,rerun,8,fail_to_run\ncpu,rerun,8,pass\ncpu,large,8,pass_due_to_skip\n"
    )
    (tmp_path / "accuracy_inductor.csv").write_text(UPSTREAM_HEADER + "cuda,rerun,8,OOM\n")
    (tmp_path / "timings.csv").write_text("dev,name,speedup\ncpu,rerun,1.2\n")
    amp = {"dtype": "amp_bf16"}
    now = [record("rerun", "crash", config=amp), record("rerun"), record("large", config=amp)]
    assert changes(Findings(now, baseline=read_baseline(tmp_path))) == {
        "newly failing": [now[0].cell.id],
        "new": [now[2].cell.id, now[1].cell.id],
        "missing": ["accuracy_inductor.csv: rerun on cuda"],
    }


def test_a_bad_baseline_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no results"):
        read_baseline(tmp_path)
    (tmp_path / "old.csv").write_text(UPSTREAM_HEADER + "cpu,net,8,passs\n")
    with pytest.raises(InputError, match=r"old\.csv:2: 'passs'"):
        read_baseline(tmp_path)


def test_skips_that_differ_only_by_model_share_a_line():
    skips = [record(name, "skipped", f"{name} needs TorchBench") for name in ("drq", "moco")]
    lines = list(summary(Findings([*skips, record("gone", "skipped", "timm has no gone")])))
    assert lines[lines.index("skipped:") + 1 :] == [
        "  <model> needs TorchBench [2 cells of drq, moco]",
        "  timm has no gone [timm::gone::inference-float32-static-default-cpu]",
    ]

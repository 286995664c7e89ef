"""Made-up results, for what reads them."""

import dataclasses
import json

from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXES, Configuration, multiply
from pytest_inductor_accuracy.core.failure import Failure, FailureKind
from pytest_inductor_accuracy.core.record import Record
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.results.run_plan import RunPlan

PLATFORM = {"torch": "2.14.1", "torch_commit": "5c48869", "hardware": "some CPU"}
OUTCOMES = {"pass": "passed", "skipped": "skipped"}


def record(model, status="pass", reason="", suite="timm", config=None, platform=None, **facts):
    cell = Cell(suite, model, Configuration(**config or {}))
    fails = reason and Status(status).is_failure  # Its cause is read from the reason, as stored.
    return Record(
        cell,
        Result(
            Status(status), reason, failure=Failure(FailureKind.UNTYPED) if fails else None, **facts
        ),
        OUTCOMES.get(status, "failed"),
        platform=platform or PLATFORM,
        repro=f"pytest {cell.id}",
    )


def without_typed_fields(each):
    """As it is read from a line that an older release wrote."""
    later = ("failure", "changed_counts", "worst_tensor")
    return Record.from_dict({k: v for k, v in each.to_dict().items() if k not in later})


def many_records():
    configs = multiply({**AXES, "device": ["cpu"]}, Configuration())
    return [
        record(
            f"model_{model}",
            *(("fail_to_run", f"Error{model % 40}: " + "long " * 70) if model % 3 else ()),
            config=dataclasses.asdict(config),
            detail="a line of a traceback\n" * 40 * bool(model % 3),
            margin=0.3,
            error=1e-6 * (1 + model),
            noise=1e-6,
        )
        for model in range(200)
        for config in configs
    ]


def save(folder, *records, planned=(), shard=(1, 1)):
    folder.mkdir(parents=True)
    (folder / "results.jsonl").write_text("".join(json.dumps(r.to_dict()) + "\n" for r in records))
    RunPlan([*(r.cell.id for r in records), *planned], *shard).write(folder)
    return folder


# Text that markup, a spreadsheet or a shell could take for its own.
NAME = "=cmd|' /C calc'!A0 <b>x</b>"
ERROR = '</script><img src=x onerror=alert(1)> `a` | "b" ``` [c](d) @e \\| $style **f**'
AWKWARD = [record(NAME, "fail_to_run", ERROR, detail=f"```\n# {ERROR}"), record("plain")]

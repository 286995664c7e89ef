"""Writes the script that runs one wrong kernel on the inputs that it got."""

import ast
import re
from pathlib import Path
from typing import Any

import torch

from pytest_inductor_accuracy.check.compare.comparison import Finding
from pytest_inductor_accuracy.check.kernels.findings import Replay
from pytest_inductor_accuracy.check.kernels.memory import LARGEST_GUARD, POISON
from pytest_inductor_accuracy.core.plumbing.handoff import KERNEL_DATA, KERNEL_SCRIPT

REPRODUCED = "REPRODUCED"

_SCRIPT = '''\
"""Runs one of Inductor's kernels on the inputs that it got. It needs only torch.

The exit code is 1 if the kernel is wrong. Edit its source below, and run this again.
"""

# {sentence}

{definitions}


import math
import sys
from pathlib import Path

import torch

saved = torch.load(Path(__file__).with_name("{data}"))

# Each storage is placed between two guard zones, so that a stray write shows.
zones = {{}}
for name, value in saved["variables"].items():
    if isinstance(value, torch.Tensor) and value.numel():
        if value.device.index:  # A kernel is launched on the current card.
            torch.accelerator.set_device_index(value.device.index)
        old = value.untyped_storage()
        if old.data_ptr() not in zones:
            size = old.nbytes()
            words = torch.full(({guard} + size // 2 + 1,), {poison}, dtype=torch.int16)
            whole = words.to(value.device).view(torch.uint8)
            inside = whole.untyped_storage()[{guard} : {guard} + size]
            inside.copy_(old)
            guards = whole[:{guard}], whole[{guard} + size :]
            zones[old.data_ptr()] = name, inside, guards, [guard.clone() for guard in guards]
        inside = zones[old.data_ptr()][1]
        value = value.new_empty(0).set_(inside, value.storage_offset(), value.shape, value.stride())
    globals()[name] = value

{statements}

faults = [
    f"it wrote outside {{name}}"
    for name, _, guards, before in zones.values()
    if not all(map(torch.equal, guards, before))
]
{comparison}
print("{reproduced}: " + "; ".join(faults) if faults else "the kernel is within its limits")
sys.exit(bool(faults))
'''
_COMPARISON = """\
result = ({result}).reshape(-1)
result = torch.view_as_real(result).reshape(-1) if result.is_complex() else result
result, reference, eager = result.double(), saved["reference"].double(), saved["eager"].double()
"""
_OF_FLOATS = """\
strays = int((result.isfinite() != eager.isfinite()).sum())
counted = (reference.abs() >= saved["from"]) & (reference.abs() < saved["below"])
counted &= result.isfinite()
error = torch.where(counted, result - reference, 0.0).abs()
rmse = float(error.norm()) / max(int(counted.sum()), 1) ** 0.5
worst = float((error / (reference.abs() + saved["rms"])).nan_to_num(0.0).max())
if strays:
    faults.append(f"{strays} elements disagree with eager on NaN or infinity")
if rmse > saved["rmse"]:
    faults.append(f"the RMSE against fp64 is {rmse:.3e}, and its limit {saved['rmse']:.3e}")
if worst > saved["worst"]:
    faults.append(f"the worst element is off by {worst:.3e}, and its limit {saved['worst']:.3e}")
"""
_OF_INTEGERS = """\
wrong = int(((result != reference) & (result != eager)).sum())
if wrong > saved["allowed"]:
    faults.append(f"{wrong} elements differ from both eager and fp64")
"""


def write(folder: Path, finding: Finding) -> None:
    replay: Replay = finding.replay
    saved: dict[str, Any] = {"variables": replay.variables}
    comparison = ""
    if verdict := replay.verdict:
        saved |= {"reference": verdict.reference.clone(), "eager": verdict.eager.clone()}
        comparison = _COMPARISON.format(result=replay.result)
        if verdict.numbers.is_floating_point():
            stick, _, limit = verdict.worst_band
            largest = min(stick.band[1], torch.finfo(verdict.numbers.dtype).max)
            saved |= {"from": stick.band[0], "below": largest, "rms": stick.rms}
            saved |= {"rmse": limit.rmse, "worst": limit.worst}
            comparison += _OF_FLOATS
        else:
            saved["allowed"] = verdict.allowed
            comparison += _OF_INTEGERS
    torch.save(saved, folder / KERNEL_DATA)
    statements = "\n".join(replay.step.statements)
    script = _SCRIPT.format(
        sentence=finding.sentence,
        definitions=_definitions(finding.source, statements),
        data=KERNEL_DATA,
        guard=LARGEST_GUARD,
        poison=hex(POISON),
        statements=statements,
        comparison=comparison,
        reproduced=REPRODUCED,
    )
    (folder / KERNEL_SCRIPT).write_text(script, encoding="utf-8")


def _definitions(source: str, statements: str) -> str:
    """The generated module up to its wrapper, with only the kernels that the statements use."""
    lines, pieces = source.split("\n"), []
    for node in ast.parse(source).body:
        if getattr(node, "name", None) in ("Runner", "call"):
            break
        pieces.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
    kept: list[str] = []
    for piece in reversed(pieces):  # A kernel may choose among others that come before it.
        kernel = re.match(r"(\w+) = async_compile\.", piece)
        if not kernel or re.search(rf"\b{kernel[1]}\b", "\n".join([statements, *kept])):
            kept.append(piece)
    return "\n".join(reversed(kept))

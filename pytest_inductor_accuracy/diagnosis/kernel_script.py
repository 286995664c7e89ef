"""Writes the script that runs one wrong kernel on the inputs that it got."""

import ast
import re
import textwrap
from pathlib import Path
from typing import Any

import torch

from ..core import thresholds
from ..core.plumbing.handoff import KERNEL_DATA, KERNEL_SCRIPT
from ..kernels import folding
from ..kernels.describing import Replay
from ..kernels.report import KernelFault
from ..kernels.watching import memory
from ..kernels.wrapper import kernel_definitions
from ..numerics import rule
from ..tensors import subclasses
from . import saved_limits
from .carrying import carried

REPRODUCED = "REPRODUCED"

_SCRIPT = '''\
"""Runs one of Inductor's kernels on the inputs that it got. It needs {needs}.

The exit code is 1 if the kernel is wrong. Edit its source below, and run this again.
"""

# {sentence}
{emulation}
{definitions}
{check}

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
            zones[old.data_ptr()] = name, check.guarded(value)
        inside = zones[old.data_ptr()][1].untyped_storage().copy_(old)
        value = value.new_empty(0).set_(inside, value.storage_offset(), value.shape, value.stride())
    globals()[name] = value



def breaches():
    wrong = "limits" in saved and check.breach(saved["limits"], {result}, *saved["others"])
    return [wrong] if wrong else []


{call}

faults += [f"it wrote outside {{name}}" for name, zone in zones.values() if check.trespass(zone)]
print("{reproduced}: " + "; ".join(faults) if faults else "the kernel is within its limits")
sys.exit(bool(faults))
'''
_CALL = "{statements}\nfaults = breaches()"
_EMULATION = """
import atexit

from pytest_inductor_accuracy.core.errors import FaultyLaunch
from pytest_inductor_accuracy.emulation.cuda import emulating_cuda
from pytest_inductor_accuracy.kernels.rivals import Offers

emulation = emulating_cuda()
emulation.__enter__()
atexit.register(emulation.__exit__, None, None, None)
"""
_EMULATED_CALL = """\
other_configurations = Offers()
other_configurations.open()
try:
{indented}
except FaultyLaunch as fault:
    faults = [str(fault)]
else:
    faults = breaches()
for configuration in other_configurations.close():
    with configuration.in_place():
        faults += [f"with {{configuration.name}}, {{wrong}}" for wrong in breaches()]"""


def write(folder: Path, finding: KernelFault, replay: Replay, is_emulated: bool = False) -> None:
    saved: dict[str, Any] = {"variables": replay.variables}
    if wrong := replay.assessment:
        bands = wrong.bands if wrong.numbers.is_floating_point() else []
        limits = ((stick.band, limit) for stick, _, limit in bands)
        saved["limits"] = saved_limits.saved_limits(limits, wrong.integer_samples, wrong.multiplier)
        saved["others"] = wrong.eager.clone(), wrong.reference.clone()
    torch.save(saved, folder / KERNEL_DATA)
    statements = "\n".join(replay.step.statements)
    call = _EMULATED_CALL if is_emulated else _CALL
    script = _SCRIPT.format(
        sentence=finding.sentence,
        definitions=_definitions(finding.source, statements),
        data=KERNEL_DATA,
        check=carried("check", subclasses, memory, folding, thresholds, rule, saved_limits),
        needs="torch and pytest-inductor-accuracy" if is_emulated else "only torch",
        emulation=_EMULATION * is_emulated,
        call=call.format(statements=statements, indented=textwrap.indent(statements, "    ")),
        result=replay.result,
        reproduced=REPRODUCED,
    )
    (folder / KERNEL_SCRIPT).write_text(script, encoding="utf-8")


def _definitions(source: str, statements: str) -> str:
    """The generated module up to its wrapper, with only the kernels that the statements use."""
    lines, pieces, kernels = source.split("\n"), [], kernel_definitions(source)
    for node in ast.parse(source).body:
        if getattr(node, "name", None) in ("Runner", "call"):
            break
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
        pieces.append("\n".join(lines[first - 1 : node.end_lineno]))
    kept: list[str] = []
    for piece in reversed(pieces):  # A kernel may choose among others that come before it.
        kernel = next((name for name, text in kernels.items() if piece.endswith(text)), None)
        if not kernel or re.search(rf"\b{kernel}\b", "\n".join([statements, *kept])):
            kept.append(piece)
    return "\n".join(reversed(kept))

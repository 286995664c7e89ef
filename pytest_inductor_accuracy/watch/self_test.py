"""Has the kernel check proven on a tiny model, once for each install of torch.

That runs in a process of its own, since it resets the compiler. The job's is left alone.
"""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

from ..check.proof import Proofs, without_proof
from ..compiler import internals
from ..core.claim import Claim
from ..core.errors import NO_FIT, BrokenEnvironment
from ..core.plumbing.files import own_sources, read_json, write_json
from ..core.plumbing.processes import python_command
from ..core.plumbing.variables import CACHE_VARIABLE, TRITON_CACHE_VARIABLE, ignored_variables
from ..core.result import Result, Status
from ..execution.environment import python_path
from ..kernels.definitions import philox

_LONGEST_SECONDS = 900
_END_OF_LOG = 500


def upheld(result: Result, device: torch.device, needs_generator: bool) -> Result:
    """`needs_generator` says that a finding rests on our own version of Inductor's generator."""
    if result.status not in (Status.PASS, Status.FAIL_ACCURACY):
        return result
    answer = _answer(device, needs_generator)
    if "misfit" in answer:
        return Result(Status.INFRA_ERROR, answer["misfit"], notes=result.notes)
    if "obstacle" in answer and result.status is Status.PASS:
        return without_proof(result, answer["obstacle"])
    return result


@functools.cache
def _answer(device: torch.device, needs_generator: bool) -> dict[str, str]:
    """Empty if the check works. One rank asks, and the others then find that on the disk."""
    sources = [path.read_bytes() for path in own_sources()]
    install = (sys.version, internals.build_identity(), sources, device.type, needs_generator)
    folder = platformdirs.user_cache_path("pytest-inductor-accuracy", appauthor=False) / "watch"
    passed = folder / hashlib.sha256(repr(install).encode()).hexdigest()
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(passed.with_suffix(".lock"), timeout=_LONGEST_SECONDS))
            if passed.exists():
                return {}
        if not (answer := _ask(device, needs_generator)):
            with contextlib.suppress(OSError):
                passed.touch()
    return answer


def _ask(device: torch.device, needs_generator: bool) -> dict[str, str]:
    left_out = {*ignored_variables(), TRITON_CACHE_VARIABLE, "TORCH_TRACE", "TORCH_LOGS_OUT"}
    variables = {name: value for name, value in os.environ.items() if name not in left_out}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "answer.json")
        variables |= {CACHE_VARIABLE: folder, "PYTHONPATH": python_path()}
        command = python_command("watch.self_test", path, device, json.dumps(needs_generator))
        ran = subprocess.run(
            command,
            env=variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LONGEST_SECONDS,
        )
        answer: dict[str, str] | None = read_json(path)
    died = f"its process ended with code {ran.returncode}: {ran.stderr.strip()[-_END_OF_LOG:]}"
    return {"obstacle": died} if answer is None else answer


def _prove(device: torch.device, needs_generator: bool) -> dict[str, str]:
    claim = Claim(device.type, uses_inductor=True, checks_kernels=True, training=True)
    try:
        if obstacle := Proofs().require(claim, device.index or 0):
            return {"obstacle": obstacle}
    except BrokenEnvironment as error:
        return {"misfit": str(error)}
    if needs_generator and not philox.is_inductors(device):
        return {"misfit": f"{NO_FIT}: Inductor's own generator is not the one that we know"}
    return {}


if __name__ == "__main__":
    write_json(Path(sys.argv[1]), _prove(torch.device(sys.argv[2]), json.loads(sys.argv[3])))

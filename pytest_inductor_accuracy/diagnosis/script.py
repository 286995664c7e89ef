"""Writes a script that shows a failure with only torch, NumPy and the model's own library."""

import base64
import io
import os
import pprint
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ..check.compare.noise import integers_of, limit_of
from ..check.compare.pairing import Target
from ..check.runs import program
from ..check.strict import StrictCheck
from ..compiler import compiler_state, draws, op_database, signs
from ..core import thresholds
from ..core.cell import split_parameters
from ..core.errors import describe_error
from ..core.job import Job
from ..core.plumbing.credentials import hide_in_settings, without_credentials
from ..core.plumbing.files import PACKAGE_FOLDER, write_atomically
from ..core.plumbing.handoff import SCRIPT, SCRIPT_DATA
from ..core.plumbing.variables import inherited_variables
from ..core.result import Status
from ..emulation import cuda
from ..numerics import directions, rule
from ..tensors import aliasing, calls, leaves, subclasses
from ..tensors.copies.copier import tensors_of
from ..tensors.leaves import tensors_in
from ..tensors.subclasses import is_wrapper
from . import saved_limits, script_body
from .carrying import carried, standalone_source
from .excerpt import Excerpt, excerpt

_EMBEDDED_LIMIT = 1 << 20
_DATA_LIMIT = 1 << 30
# The names that `script_body` gives to the modules that the script carries.
_CARRIED_AS = [
    f"_checks_{n}" for n in ("aliasing", "calls", "draws", "leaves", "limits", "program", "signs")
]
_EMULATED = (
    "# It emulates CUDA, with pytest-inductor-accuracy. "
    f"With {script_body._ON_GPU}, it needs only torch and a GPU."
)


class CannotWrite(Exception):
    pass


def write(folder: Path, job: Job, check: StrictCheck, path: str, wrong: str | None) -> None:
    """`check` is of the submodule at `path`, and `wrong` the name of the value to compare."""
    part = check.subject
    source, builder = Excerpt("", [], set()), "None"
    if job.file and job.module:
        builder = _builder(job)
        source = excerpt(Path(job.file), job.module, split_parameters(job.cell.model)[0])
    copied = [leaves, calls, directions, program, draws, signs, subclasses, aliasing]
    copied += [thresholds, rule, saved_limits]
    if job.cell.has_samples:
        copied += [op_database, sys.modules[type(part.model).__module__]]
    if job.cell.built_in and (built_in_program := part.workload.program):
        copied.append(sys.modules[built_in_program.__module__])
        builder = f"lambda: (None, None, None, _checks_program.{built_in_program.__name__})"
    data = _data(check, with_code=job.cell.built_in)
    packages = source.packages | {job.cell.config.backend.partition(":")[0].partition(".")[0]}
    if job.cell.built_in and not job.cell.has_samples:
        packages |= {type(module).__module__.partition(".")[0] for module in part.model.modules()}
    packages |= {PACKAGE_FOLDER.name} if job.cell.config.emulate else set()
    head = [
        f"# Shows the failure of {job.cell.id!r} with torch {torch.__version__}.",
        "# It exits with 1 while the failure is there, and with 0 once it is mended.",
        *[_EMULATED] * bool(job.cell.config.emulate),
        *source.futures,
        "import os\nimport pathlib\nimport sys\n",
    ]
    head += setting_variables()
    head += imports_from_outside(packages, job.cell.config.device)
    embedded = base64.b64encode(data).decode() if len(data) <= _EMBEDDED_LIMIT else None
    beside = f"pathlib.Path(__file__).with_name({SCRIPT_DATA!r})"
    text = [
        *head,
        source.text,
        carried(" = ".join(_CARRIED_AS), *copied),
        standalone_source(script_body),
        f"_SETTINGS = {pprint.pformat(_settings(check, path, wrong), sort_dicts=False)}",
        "# What torch.save made of the weights, the inputs, and the bounds on each error.",
        f"_DATA = {beside if embedded is None else repr(embedded)}",
        '\nif __name__ == "__main__":',
        f"    sys.exit(_Reproduction(_SETTINGS, _DATA, {builder}).run())\n",
    ]
    (folder / SCRIPT).unlink(missing_ok=True)  # Or a kill could leave the old script with new data.
    if embedded is None:
        write_atomically(folder / SCRIPT_DATA, data)
    else:
        (folder / SCRIPT_DATA).unlink(missing_ok=True)
    write_atomically(folder / SCRIPT, "\n".join(text).encode())


def shows(status: Status, exit_code: int, output: str) -> bool:
    """Whether a run of the script failed in the cell's way, and not of a fault of its own."""
    died = script_body._COMPILING in output and exit_code not in (0, 1)
    if status is Status.FAIL_TO_RUN:
        return script_body._RAISED in output
    return script_body._WRONG in output or (died and script_body._RAISED not in output)


def _builder(job: Job) -> str:
    """Python for the function that builds a user's model."""
    if job.pytest_setup is None:
        return job.cell.model
    if job.pytest_setup.parameters is None:
        raise CannotWrite("only pytest can build it, since it has fixtures, a class or such values")
    return f"lambda: {split_parameters(job.cell.model)[0]}(**{job.pytest_setup.parameters})"


def _limits(check: StrictCheck, target: Target) -> tuple[Any, ...]:
    """The limits allow for all the noise that has been sampled so far."""
    samples = [] if target.key in check.omitted_casts.found else check.noise.samples(target)
    sticks = target.yardsticks if target.is_float else []
    bands = [(stick.band, limit_of(target, index, samples)) for index, stick in enumerate(sticks)]
    return saved_limits.saved_limits(bands, integers_of(target, samples), target.multiplier)


def _data(check: StrictCheck, with_code: bool) -> bytes:
    """A library's classes are pickled by name. A test file's are rebuilt from its source."""
    part = check.subject
    if sum(tensor.nbytes for _, tensor in tensors_in(part.model)) > _DATA_LIMIT:
        raise CannotWrite(f"its weights pass {_DATA_LIMIT >> 30} GiB; try --scale small")
    if part.is_borrowed or any(map(is_wrapper, tensors_of(part.model))):
        raise CannotWrite("the model cannot be copied, or holds tensor subclasses")
    limits = {key: _limits(check, target) for key, target in check.targets.items()}
    data: dict[str, Any] = {"calls": part.calls, "bounds": limits}
    if with_code:
        data["model"] = part.model
    else:
        data["weights"] = part.model.state_dict()
        data["training"] = [module.training for module in part.model.modules()]
    saved = io.BytesIO()
    try:
        torch.save(data, saved)
    except Exception as error:
        raise CannotWrite(f"it cannot be saved: {describe_error(error)}") from None
    return saved.getvalue()


def _settings(check: StrictCheck, path: str, wrong: str | None) -> dict[str, Any]:
    part, compiler = check.subject, check.compiler()
    config, precision = part.config, part.precision
    carries_model = part.loaded.samples is not None
    return {
        "submodule": path,
        "carried_module": type(part.model).__module__.rpartition(".")[2] * carries_model,
        "compare": wrong,
        "training": config.training,
        "device": config.device,
        "emulate": config.emulate,
        "emulator": config.emulate and cuda.__name__,
        "dtype": precision.cast_to and str(precision.cast_to).removeprefix("torch."),
        "autocast": precision.autocast and str(precision.autocast).removeprefix("torch."),
        "card": part.options.card,
        "deterministic": part.options.is_deterministic and not config.max_autotune,
        "backend": config.backend,
        "exported": config.is_exported and ("alone" if config.export else "aoti"),
        "fullgraph": config.fullgraph,
        "arrives_compiled": part.arrives_compiled,
        "has_program": part.workload.program is not None,
        "manners": list(part.manners),
        "torch_config": hide_in_settings(part.options.torch_config),
        "dynamo_config": compiler_state.recompile_options(),
        "inductor_config": hide_in_settings(compiler.inductor_settings()),
        "dynamic": {f"inputs{name}": dims for name, dims in compiler.dynamic.items()},
        "threads": part.options.threads,
        "seed": part.options.seed,
    }


def setting_variables() -> list[str]:
    """The line that gives a script the compiler's environment variables, if there are any."""
    variables = without_credentials(inherited_variables())
    variables.pop("TORCHINDUCTOR_COMPILE_THREADS", None)
    return [f"os.environ.update({variables!r})"] * bool(variables)


def imports_from_outside(packages: set[str], device: str) -> list[str]:
    """The lines that make these packages importable, and import the device's own."""
    vendors = {f"torch_{device}"} & sys.modules.keys()
    paths = [f"sys.path.append({root!r})" for root in _uninstalled_roots(packages | vendors)]
    return [*["import sys"] * bool(paths), *paths, *(f"import {each}" for each in vendors)]


def _uninstalled_roots(packages: Iterable[str]) -> list[str]:
    installed = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    roots = set()
    for package in packages:
        module = sys.modules.get(package)
        place = next(iter(getattr(module, "__path__", ())), getattr(module, "__file__", None))
        if place and not place.startswith(tuple(folder + os.sep for folder in installed)):
            roots.add(str(Path(place).parent))
    return sorted(roots)

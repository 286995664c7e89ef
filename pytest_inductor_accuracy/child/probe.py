"""Questions about the installation that only torch can answer."""

import contextlib
import importlib.metadata
import importlib.util
import platform
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..check.blame import result_of_exception
from ..check.check_options import CheckOptions
from ..check.runs.compilation import Compiler, why_no_backend
from ..compiler import compiler_state, internals
from ..core.configuration import Configuration
from ..core.errors import BrokenEnvironment, CannotRunHere, InputError, describe_error, suggest
from ..core.result import Status
from ..suites.loaders import loader_of
from ..tensors.devices import open_device, why_unknown

_COMPILER_ADVICE = "Install g++, clang++ or MSVC, or name one in the CXX variable."
_VALIDATION = "fx.experimental._config.translation_validation"
_STDERR_LIMIT = 300
_PROBE_ELEMENTS = 64


def describe_device(kind: str) -> dict[str, Any]:
    """Return {"absent": reason} if this machine has no such device.

    "unknown" then says whether torch does not even know the name. Otherwise return "platform"
    (versions and hardware), "cards" (the number of devices), "free_memory" (that of the fullest
    GPU, or None) and "compiler_problem" (why the C++ compiler is unusable, or None).
    """
    if reason := why_unknown(kind):
        return {"absent": reason, "unknown": True}
    device = open_device(kind)
    if reason := device.why_absent():
        return {"absent": reason}
    compiler, problem = _find_compiler()
    described = {"torch": str(torch.__version__), "torch_commit": torch.version.git_version}
    for library in ("torchvision", "timm", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            described[library] = importlib.metadata.version(library)
    described |= {
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "compiler": compiler,
        **device.platform(),
    }
    free = [open_device(kind, card).free_memory() or 0 for card in range(device.count())]
    return {
        "platform": described,
        "cards": len(free),
        "free_memory": min(free) or None,
        "compiler_problem": problem,
    }


def why_nothing_compiles(kind: str, wrapper: str, inductor_config: dict[str, Any]) -> str | None:
    """Build and run one small kernel. Nothing less tests a GPU's toolchain and driver."""
    device = open_device(kind)
    options = CheckOptions(
        Configuration(device=kind, wrapper=wrapper), inductor_config=inductor_config
    )
    compiler = Compiler(options, {})
    try:
        with compiler_state.empty_caches(), device.activated(), compiler.active():
            inputs = (torch.ones(_PROBE_ELEMENTS).to(device.target),)
            compiler.compile(torch.nn.Softsign(), [inputs])(*inputs)
            device.synchronize()
    except Exception as error:
        why = result_of_exception(error, Status.FAIL_TO_RUN).reason
        other = "--backend aot_eager" if wrapper == "default" else "--wrapper default"
        return (
            f"Inductor cannot run any kernel on {kind} with the {wrapper} wrapper: {why}. "
            f"Fix that, or run with {other}"
        )
    return None


def find_option_problem(
    config_keys: list[str], torch_config: dict[str, Any], backends: list[str]
) -> str | None:
    known = internals.inductor_config_keys()
    for key in config_keys:
        if key not in known:
            return f"--inductor-config: Inductor has no setting {key!r}.{suggest(key, known)}"
    for path in torch_config:
        try:
            internals.find_setting(path)
        except InputError as error:
            return f"--torch-config: {error}"
    if torch_config.get(_VALIDATION) and importlib.util.find_spec("z3") is None:
        return "--torch-config: translation validation needs Z3: pip install z3-solver"
    for backend in backends:
        if problem := why_no_backend(backend):
            return f"--backend: {problem}"
    return None


def known_names(suite: str) -> list[str]:
    try:
        return loader_of(suite).known_names()
    except (CannotRunHere, BrokenEnvironment):
        return []


def _find_compiler() -> tuple[str, str | None]:
    """The C++ compiler's version, and why Inductor cannot use it, if it cannot."""
    try:
        compiler = internals.cxx_compiler()
    except Exception as error:
        return "none", f"Inductor needs a C++ compiler: {describe_error(error)}. {_COMPILER_ADVICE}"
    shown = subprocess.run(
        [compiler, "--version"], capture_output=True, text=True, errors="replace"
    )
    version = (shown.stdout or shown.stderr or compiler).splitlines()[0]
    if platform.system() == "Windows":
        return version, None
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <cstdint>\n#include <patchlevel.h>\n")
        include = f"-I{sysconfig.get_path('include')}"
        tried = subprocess.run(
            [compiler, include, "-c", source], cwd=folder, capture_output=True, errors="replace"
        )
    if "patchlevel.h" in tried.stderr:
        return version, "Inductor needs Python's C headers. Install python3-dev or its equivalent."
    if tried.returncode:
        return version, f"The C++ compiler {compiler} does not work: {tried.stderr[:_STDERR_LIMIT]}"
    return version, None

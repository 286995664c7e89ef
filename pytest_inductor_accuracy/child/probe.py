"""Questions about the installation that only torch can answer."""

import contextlib
import importlib.metadata
import platform
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

import torch

from pytest_inductor_accuracy.check.runs.compiler import why_no_backend
from pytest_inductor_accuracy.core.errors import InputError, describe_error, suggest
from pytest_inductor_accuracy.tensors import internals
from pytest_inductor_accuracy.tensors.devices import open_device

_COMPILER_ADVICE = "Install g++, clang++ or MSVC, or name one in the CXX variable."
_STDERR_LIMIT = 300


def describe_device(kind: str) -> dict[str, Any]:
    """Return {"absent": reason} if this machine has no such device.

    Otherwise return "platform" (versions and hardware), "cards" (the number of devices) and
    "compiler_problem" (why the C++ compiler is unusable, or None).
    """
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
    return {"platform": described, "cards": device.count(), "compiler_problem": problem}


def find_option_problem(
    config_keys: list[str], torch_paths: list[str], backends: list[str]
) -> str | None:
    known = internals.inductor_config_keys()
    for key in config_keys:
        if key not in known:
            return f"--inductor-config: Inductor has no setting {key!r}.{suggest(key, known)}"
    for path in torch_paths:
        try:
            internals.find_setting(path)
        except InputError as error:
            return f"--torch-config: {error}"
    for backend in backends:
        if problem := why_no_backend(backend):
            return f"--backend: {problem}"
    return None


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
        return version, "Inductor needs Python's C headers. Install python3-dev or its like."
    if tried.returncode:
        return version, f"The C++ compiler {compiler} does not work: {tried.stderr[:_STDERR_LIMIT]}"
    return version, None

"""Digests of all that decides what a model's eager and fp64 runs give."""

import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..check.subject import Subject
from ..compiler import internals
from ..core.job import Job
from ..core.plumbing.files import PACKAGE_FOLDER, own_sources
from ..tensors.leaves import MODULE_INTERNALS, walk

# Variables with these prefixes choose among eager's kernels.
_KERNEL_VARIABLES = (
    *("ATEN_", "ONEDNN_", "DNNL_", "MKL_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "MIOPEN_"),
    *("PYTORCH_", "TORCH_BLAS", "TORCH_CUDNN", "TORCH_ALLOW", "TORCH_MKLDNN", "TIMM_"),
)
# How deep to look into a module's attributes. This reaches the fields of a config that it holds.
_SETTINGS_DEPTH = 3


def digest(*values: Any) -> str:
    """Takes any nesting of tensors and plain values. It raises for a tensor that is not dense."""
    hashed = hashlib.sha256()
    for path, leaf in walk(values, ""):
        if isinstance(leaf, np.ndarray):
            leaf = torch.tensor(leaf)
        if isinstance(leaf, torch.Tensor):
            form = (path, leaf.dtype, leaf.shape, leaf.stride(), leaf.requires_grad)
            hashed.update(repr(form).encode())
            flat = leaf.detach().cpu().contiguous().view(-1)
            # Unlike .numpy(), this leaves the storage resizable.
            hashed.update(np.from_dlpack(flat.view(torch.uint8)).data if len(flat) else b"")
        else:
            hashed.update(leaf if isinstance(leaf, bytes) else repr((path, leaf)).encode())
    return hashed.hexdigest()


def model_fingerprint(job: Job, subject: Subject) -> str:
    """A digest of all that decides the runs, except for the inputs and autocast."""
    config = subject.config
    machine = [subject.device.kind, subject.device.hardware(), job.platform, job.threads]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_KERNEL_VARIABLES))
    return digest(
        [job.cell.suite, job.cell.model, config.mode, config.protocol, job.seed, job.torch_config],
        [config.kv_cache, config.optimizer, config.emulate, subject.options.is_deterministic],
        [machine, variables, internals.build_identity(), np.__version__],
        [path.read_bytes() for path in _sources(job, subject)],
        subject.model,
        list(_settings(subject.model)),
    )


def _sources(job: Job, subject: Subject) -> list[Path]:
    """The imported files of the model's libraries, the file that declares it, and all of ours."""
    classes = {cls for module in subject.model.modules() for cls in type(module).__mro__}
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    packages -= {"torch", PACKAGE_FOLDER.name}
    files = {
        vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in packages and module is not None
    }
    return [*sorted(Path(file) for file in (*files, job.file) if file), *own_sources()]


def _settings(model: torch.nn.Module) -> Iterator[Any]:
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        yield prefix, type(module), module.training
        for name, value in vars(module).items():
            shared = id(value) in seen and hasattr(value, "__dict__")
            if name not in MODULE_INTERNALS and not shared:
                seen.add(id(value))
                yield from walk(value, name, _SETTINGS_DEPTH)

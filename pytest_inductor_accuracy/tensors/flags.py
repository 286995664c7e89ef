"""Switches torch to repeatable arithmetic for a while, and then back to what its user had set."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from .eager_internals import backend_flags_unfrozen


@contextlib.contextmanager
def repeatable_libraries() -> Iterator[None]:
    with (
        # cuBLAS repeats its results only with a fixed workspace.
        _variable("CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        backend_flag(torch.backends.cudnn, "deterministic", True),
        backend_flag(torch.backends.cudnn, "benchmark", False),
        backend_flag(torch.backends.mkldnn, "deterministic", True),
        _without_tf32(),
    ):
        yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an older and a newer set of switches for TF32, and setting one changes the other.

    The older ones cannot be read once a program has used the newer ones. They are then taken to
    have their defaults.
    """
    backends: Any = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    newer = [part.fp32_precision for part in parts]
    matmul_precision, cudnn_allows = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn_allows = backends.cudnn.allow_tf32
    with backend_flags_unfrozen():
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        with backend_flags_unfrozen():
            torch.set_float32_matmul_precision(matmul_precision)
            backends.cudnn.allow_tf32 = cudnn_allows
            for part, precision in zip(parts, newer, strict=True):
                part.fp32_precision = precision


@contextlib.contextmanager
def backend_flag(backend: Any, name: str, value: bool) -> Iterator[None]:
    before = bool(getattr(backend, name))
    with backend_flags_unfrozen():
        setattr(backend, name, value)
    try:
        yield
    finally:
        with backend_flags_unfrozen():
            setattr(backend, name, before)


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Unlike mock.patch.dict, it keeps the other variables that torch sets in the meantime."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before

"""Runs the real check with CUDA emulated, and plants faults in the source of Triton kernels."""

import contextlib
from unittest import mock

import pytest
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.graph import GraphLowering

from tests.checking import check

pytest.importorskip("triton", "3.8")


def emulated(model, *inputs, **config):
    return check(model, *inputs, backend="inductor", emulate="cuda", threads=1, **config)


def editing_kernels(old, new):
    load = AsyncCompile.triton

    def load_edited(compiler, name, source, *args, **kwargs):
        return load(compiler, name, source.replace(old, new), *args, **kwargs)

    return mock.patch.object(AsyncCompile, "triton", load_edited)


@contextlib.contextmanager
def generated_code():
    """Gives a list, which gains the source of each wrapper."""
    sources = []
    with mock.patch.object(GraphLowering, "save_output_code", staticmethod(sources.append)):
        yield sources

"""Makes one generated kernel 2% off. As a program, it does so for the script that it is given.

python spoiling.py forward|backward RANK SCRIPT ...
"""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from torch._inductor.codecache import PyCodeCache


def spoiling_a_kernel(kind="forward", factor=1.02, when=lambda call: True, tell=print):
    """The middle kernel of the first such graph scales its last result. `when` counts from 1."""
    load, spoilt = PyCodeCache.load_by_key_path, []

    def load_spoilt(*args, **kwargs):
        module = load(*args, **kwargs)
        source = Path(module.__file__).read_text()
        is_backward = "_backward']" in source.partition("\n")[0]
        kernels = re.findall(r"(\w+) = async_compile.cpp_pybinding\((\[.*?\])", source)
        writing = [
            (n, eval(types)) for n, types in kernels if re.search(r"'(float|at::BF\w+)\*", types)
        ]
        if writing and not spoilt and is_backward == (kind == "backward"):
            name, types = writing[len(writing) // 2]
            at = max(n for n, each in enumerate(types) if each in ("float*", "at::BFloat16*"))
            setattr(module, name, _scaling(getattr(module, name), at, factor, when))
            spoilt.append(name)
            tell(f"spoilt: {name}")
        return module

    return mock.patch.object(PyCodeCache, "load_by_key_path", load_spoilt)


def _scaling(kernel, position, factor, when):
    calls = []

    def wrong(*args):
        kernel(*args)
        calls.append(None)
        if when(len(calls)):
            args[position].data.mul_(factor)

    return wrong


if __name__ == "__main__":
    _, kind, rank, *sys.argv = sys.argv
    if os.environ.get("RANK", "0") == rank:
        spoiling_a_kernel(kind).start()
    runpy.run_path(sys.argv[0], run_name="__main__")

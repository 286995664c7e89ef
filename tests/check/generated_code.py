"""Plants faults in the code that Inductor generates."""

import contextlib
import re
from unittest import mock

from torch._inductor.graph import GraphLowering


@contextlib.contextmanager
def editing_generated_code(edit):
    original = GraphLowering._compile_to_module_lines

    def edited(graph, wrapper):
        wrapper.value = edit(wrapper.value)
        return original(graph, wrapper)

    with mock.patch.object(GraphLowering, "_compile_to_module_lines", edited):
        yield


def after_the_tanh_kernel(statement):
    """Makes the kernel itself run this on `out`, its first argument."""

    def edit(source):
        name = re.search(r"^(cpp_\w*tanh\w*) = ", source, re.M)[1]
        faulty = f"def {name}(out, *rest, kernel={name}):\n    kernel(out, *rest)\n    {statement}"
        return source.replace("del async_compile", f"del async_compile\n{faulty}")

    return editing_generated_code(edit)

"""Joins the C++ sources of several kernels into units, each of which is compiled as one file.

Most of a compiler's time for a kernel goes to loading the headers and instantiating their
templates. The kernels of a unit pay for that once.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# In characters of kernel code. Each 100,000 add about 50 MiB to the 220 that g++ needs for one
# kernel, and each further unit costs about a second.
LARGEST_UNIT = 120_000

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include\b.*\n", re.MULTILINE)
# Any other directive may change the meaning of the kernels that follow it.
_LEAKING_DIRECTIVE = re.compile(
    r"^[ \t]*#[ \t]*(?!include\b|pragma[ \t]+(omp|unroll|GCC[ \t]+(ivdep|unroll))\b)\w",
    re.MULTILINE,
)


@dataclass(frozen=True)
class KernelSource:
    """The two parts of the file that Inductor would compile for one kernel."""

    # Unique to the kernel, and valid in C++. Inductor itself calls every kernel "kernel".
    name: str
    code: str
    # Inductor's code that makes a Python module of the kernel.
    bindings: str

    @property
    def can_share_a_file(self) -> bool:
        return not _LEAKING_DIRECTIVE.search(self.code)


def split_into_units(kernels: Iterable[KernelSource]) -> list[list[KernelSource]]:
    """Group the kernels. Those of a unit include the same headers.

    Otherwise a kernel that lacks an include would borrow its neighbour's, and a real fault in
    Inductor would be hidden.
    """
    by_headers: dict[tuple[str, ...], list[list[KernelSource]]] = defaultdict(lambda: [[]])
    for kernel in kernels:
        units = by_headers[_includes(kernel.code)]
        if units[-1] and sum(len(k.code) for k in (*units[-1], kernel)) > LARGEST_UNIT:
            units.append([])
        units[-1].append(kernel)
    return [unit for units in by_headers.values() for unit in units]


def unit_source(unit: Sequence[KernelSource]) -> str:
    """One file that defines a Python module for each kernel, under the kernel's name.

    All bindings follow all kernels, so that no kernel sees the headers that the bindings include.
    """
    first = unit[0]
    return "".join(
        [
            *_includes(first.code),
            *(_in_namespace(kernel.name, kernel.code) for kernel in unit),
            "#define PY_SSIZE_T_CLEAN\n",
            *_includes(first.bindings),
            *(_in_namespace(kernel.name, kernel.bindings) for kernel in unit),
        ]
    )


def _includes(code: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(line.lstrip() for line in _INCLUDE.findall(code)))


def _in_namespace(name: str, code: str) -> str:
    """A namespace does not separate names with C linkage, so macros rename those two."""
    return (
        f"#define kernel {name}\n"
        f"#define PyInit_kernel PyInit_{name}\n"
        f"namespace of_{name} {{\n{_INCLUDE.sub('', code)}\n}}\n"
        "#undef kernel\n"
        "#undef PyInit_kernel\n"
    )

"""Runs a kernel's TTIR, which is Triton's first intermediate representation, on the CPU.

`reading.read` turns Triton's module into plain data, and `launch.launch` runs that over a grid.
Both raise what `faults` defines. Nothing here knows of Inductor, or of the rest of the package.
"""

"""Runs Inductor's Triton kernels for an H100 on the CPU. `cuda.py` is the entry."""

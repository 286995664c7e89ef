"""Checks each of Inductor's kernels, and the rewrites before them. `audit.py` is the way in."""

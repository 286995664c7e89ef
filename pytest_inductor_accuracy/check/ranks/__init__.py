"""Keeps the ranks of a process group in step, where the model communicates between them.

The rest of the check uses only `agreement.py`.
"""

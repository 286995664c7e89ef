"""Checks each kernel that Inductor generates or calls, and each rewrite before it, against fp64.

It needs no model and no eager run. `standalone.check_kernels` puts it around any block of code.
"""

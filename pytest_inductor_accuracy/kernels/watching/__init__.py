"""Checks each kernel call of a wrapper while it runs."""

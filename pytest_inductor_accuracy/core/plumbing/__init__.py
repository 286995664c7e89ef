"""Helpers for files, text and processes, which any of the three processes may use."""

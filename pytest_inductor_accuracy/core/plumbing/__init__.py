"""Helpers for files, text and processes, for use in pytest, a keeper or a child."""

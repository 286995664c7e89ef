"""Finds where a failure comes from, and writes a script that shows it."""

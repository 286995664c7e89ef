"""Writes a run's results folder, reads it back, and summarises it for the reports."""

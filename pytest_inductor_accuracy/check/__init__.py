"""Runs one cell. Everything here runs in the child process, and imports no pytest."""

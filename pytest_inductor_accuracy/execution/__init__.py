"""Runs each cell in a process of its own, as memory and cores allow."""

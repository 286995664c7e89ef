"""Gives each run a model of its own."""

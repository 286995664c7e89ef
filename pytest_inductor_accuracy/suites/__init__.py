"""Builds the model and inputs of a cell. `loaders` says what each suite's module provides."""

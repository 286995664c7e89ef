"""The ways to check a model in the caller's own process."""

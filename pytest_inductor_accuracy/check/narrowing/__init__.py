"""Narrows a failure down: to an operator, to a few lines of torch, or to a setting."""

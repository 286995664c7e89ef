"""Pairs the values of the runs, compares them, and words the evidence. It runs no model."""

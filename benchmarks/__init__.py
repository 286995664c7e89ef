"""Measurements of the product. Run each as `python -m benchmarks.NAME`."""

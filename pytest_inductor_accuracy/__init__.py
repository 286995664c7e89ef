"""Accuracy tests for torch.compile. These two names are the whole Python API."""

from pytest_inductor_accuracy.core.workload import Workload, accuracy_model

__all__ = ["Workload", "accuracy_model"]

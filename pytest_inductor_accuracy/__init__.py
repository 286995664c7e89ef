"""Accuracy tests for torch.compile. These three names are the whole Python API."""

from pytest_inductor_accuracy.api.assertion import assert_compiles_accurately
from pytest_inductor_accuracy.core.workload import Workload, accuracy_model

__all__ = ["Workload", "accuracy_model", "assert_compiles_accurately"]

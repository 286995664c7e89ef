"""Accuracy tests for torch.compile. These three names are the whole Python API."""

from .api.assertion import assert_compiles_accurately
from .core.workload import Workload, accuracy_model

__all__ = ["Workload", "accuracy_model", "assert_compiles_accurately"]

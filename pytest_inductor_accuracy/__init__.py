"""Accuracy tests for torch.compile. These four names are the whole Python API."""

from .api.assertion import assert_compiles_accurately
from .api.watching import watch_compiled
from .core.workload import Workload, accuracy_model

__all__ = ["Workload", "accuracy_model", "assert_compiles_accurately", "watch_compiled"]

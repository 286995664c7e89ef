"""A mixin that gives each model's test class a check of torch.compile.

It runs under pytest, and under `python -m unittest examples/test_unittest_mixin.py`.
"""

import unittest

import torch
from torch import nn

from pytest_inductor_accuracy import assert_compiles_accurately


class CompileTesterMixin:
    """The class provides `model` and `inputs`."""

    def test_compiles_accurately(self):
        passed = assert_compiles_accurately(self.model, self.inputs)
        self.assertLess(passed.resolution, 1e-3)  # An error of 0.1% could not have passed.


class GatedUnitTest(CompileTesterMixin, unittest.TestCase):
    def setUp(self):
        self.model = nn.Sequential(nn.Linear(16, 32), nn.GLU(), nn.LayerNorm(16))
        self.inputs = (torch.randn(4, 16),)

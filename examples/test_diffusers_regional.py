"""A diffusers transformer of which only the repeated blocks are compiled."""

import pytest
import torch

from pytest_inductor_accuracy import assert_compiles_accurately

diffusers = pytest.importorskip("diffusers")


def test_flux_blocks():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=0,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    inputs = {
        "hidden_states": torch.randn(1, 16, 4),
        "encoder_hidden_states": torch.randn(1, 8, 32),
        "pooled_projections": torch.randn(1, 32),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.randn(16, 3),
        "txt_ids": torch.randn(8, 3),
    }
    assert_compiles_accurately(
        model, inputs, compile=lambda m: m.compile_repeated_blocks(fullgraph=True)
    )

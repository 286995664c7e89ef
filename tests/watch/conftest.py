import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """A block that finds something writes into the working folder."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    torch.manual_seed(0)

"""The cuda and xpu branches, with a stand-in for the hardware. Tensors stay on the CPU."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy.child.probe import describe_device
from pytest_inductor_accuracy.core.devices import DEVICE_TYPES, DeviceType
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.tensors.devices import Device, open_device
from tests.checking import Stateful, check, compiling, randn


@pytest.fixture(params=["cuda", "xpu"])
def card(request, monkeypatch):
    """Has exactly the functions of torch's real module, with their signatures."""
    kind = request.param
    module = mock.create_autospec(getattr(torch, kind))
    module.is_available.return_value = True
    module.device_count.return_value = 4
    module.get_device_name.return_value = "Stand-in 9000"
    module.get_rng_state.return_value = torch.zeros(8, dtype=torch.uint8)
    module.get_device_properties.return_value = SimpleNamespace(has_fp64=True)
    monkeypatch.setattr(Device, "_module", module)
    monkeypatch.setattr(Device, "target", torch.device("cpu"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    return SimpleNamespace(kind=kind, module=module)


def test_the_card_is_described(card):
    described = describe_device(card.kind)
    assert (described["cards"], described["platform"]["hardware"]) == (4, "Stand-in 9000")
    card.module.is_available.return_value = False
    assert f"no {card.kind} device" in describe_device(card.kind)["absent"]


def test_the_assigned_card_runs_deterministically_without_tf32(card):
    with open_device(card.kind, card=2).activated():
        card.module.set_device.assert_called_once_with(2)
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.backends.cudnn.allow_tf32
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


def test_autocast_is_the_devices_own(card, monkeypatch):
    monkeypatch.setattr(torch, "autocast", mock.MagicMock())
    with open_device(card.kind).autocast(torch.float16):
        torch.autocast.assert_called_once_with(card.kind, dtype=torch.float16)


def test_an_error_that_surfaces_on_synchronising_belongs_to_its_run(card):
    card.module.synchronize.side_effect = [None] * 6 + [RuntimeError("device-side assert")]
    assert check(torch.sin, randn(3), device=card.kind).status is Status.FAIL_TO_RUN


def test_a_card_that_is_full_in_fp64_leaves_the_reference_to_the_cpu(card):
    card.module.synchronize.side_effect = [None] * 4 + [torch.OutOfMemoryError()] + [None] * 4
    result = check(torch.sin, randn(3), device=card.kind)
    assert (result.status, result.reference) == (Status.PASS, "fp64 on cpu")


@pytest.mark.parametrize("card", ["xpu"], indirect=True)
def test_a_card_without_fp64_still_gets_an_fp64_reference(card):
    card.module.get_device_properties.return_value = SimpleNamespace(has_fp64=False)
    result = check(lambda x: x.sin() * (1.001 if compiling() else 1), randn(3), device="xpu")
    assert (result.status, result.reference) == (Status.FAIL_ACCURACY, "fp64 on cpu")


@pytest.mark.filterwarnings("ignore:.*CUDA is not available", "ignore:.*XPU is not available")
def test_upstream_steps_an_optimizer_on_cuda_alone(card):
    weights = []
    note = torch.compiler.disable(lambda weight: weights.append(weight.item()))
    model = Stateful(lambda self, x: (note(self.w), self.w * x)[1], w=nn.Parameter(torch.ones(())))
    result = check(model, torch.ones(3), device=card.kind, mode="training", protocol="upstream")
    assert result.status is Status.PASS, result.detail
    assert weights[:2] == pytest.approx([1, 0.99 if card.kind == "cuda" else 1])


@pytest.mark.parametrize("card", ["cuda"], indirect=True)
def test_cudagraphs_reach_inductor_and_a_skip_is_reported(card):
    result = check(torch.sin, randn(3), device="cuda", cudagraphs=True, backend="inductor")
    assert result.counters["cudagraph_skips"] > 0  # Inductor tried, and found CPU tensors.
    assert "without cudagraphs" in result.notes[0]


def test_the_card_and_its_settings_are_as_before_after_a_check(card):
    card.module.current_device.return_value = 3
    assert check(torch.sin, randn(3), device=card.kind).status is Status.PASS
    card.module.set_device.assert_called_with(3)
    card.module.set_rng_state.assert_called_with(card.module.get_rng_state.return_value, 3)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_card_that_a_kernel_has_broken_still_gives_the_result(card):
    broken = RuntimeError("an illegal memory access was encountered")
    card.module.synchronize.side_effect = [None] * 6 + [broken]
    card.module.set_device.side_effect = [None, broken]
    card.module.set_rng_state.side_effect = broken
    assert check(torch.sin, randn(3), device=card.kind).status is Status.FAIL_TO_RUN


@pytest.mark.parametrize("kind", ["mps", "vendors_own"])
def test_a_new_type_of_device_is_absent_here_and_leaves_cpu_cells_alone(monkeypatch, kind):
    if kind == "mps" and torch.mps.is_available():
        pytest.skip("needs a machine without one")
    monkeypatch.setitem(DEVICE_TYPES, kind, DeviceType(kind))
    assert f"no {kind} device" in describe_device(kind)["absent"]
    assert check(torch.sin, randn(3)).status is Status.PASS


def test_a_fresh_process_selects_no_card_but_its_own(card):
    card.module.is_initialized.return_value = False
    with open_device(card.kind, card=2).activated():
        pass
    assert {call.args for call in card.module.set_device.call_args_list} == {(2,)}

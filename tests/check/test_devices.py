"""The cuda and xpu branches, with a stand-in for the hardware. Tensors stay on the CPU."""

import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from pytest_inductor_accuracy.check.narrowing.reruns import CardSpoilt, try_compiled
from pytest_inductor_accuracy.child.cells import open_for_diagnosis, options_for
from pytest_inductor_accuracy.child.probe import describe_device, why_nothing_compiles
from pytest_inductor_accuracy.compiler.internals import deterministic_algorithms
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.device_types import DEVICE_TYPES, DeviceType
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.core.workload import Loaded, Workload
from pytest_inductor_accuracy.diagnosis import script_body
from pytest_inductor_accuracy.tensors import flags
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
    module.get_device_properties.return_value = SimpleNamespace(has_fp64=True, driver_version="9.1")
    module.mem_get_info.side_effect = lambda card: ((70 - card) << 30, 80 << 30)
    module.memory_stats.return_value = {}
    monkeypatch.setattr(Device, "_module", module)
    monkeypatch.setattr(Device, "target", torch.device("cpu"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    return SimpleNamespace(kind=kind, module=module)


def test_the_card_is_described(card):
    described = describe_device(card.kind)
    assert (described["cards"], described["platform"]["hardware"]) == (4, "Stand-in 9000")
    assert described["free_memory"] == 67 << 30
    name, version = ("cuda", torch.version.cuda) if card.kind == "cuda" else ("driver", "9.1")
    assert described["platform"].get(name) == version
    assert ("triton" in described["platform"]) == bool(importlib.util.find_spec("triton"))
    card.module.is_available.return_value = False
    assert f"no {card.kind} device" in describe_device(card.kind)["absent"]


def test_the_assigned_card_runs_without_tf32(card):
    with open_device(card.kind, card=2).activated():
        card.module.set_device.assert_called_once_with(2)
        assert not torch.backends.cudnn.allow_tf32
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


@pytest.mark.parametrize(
    ("config", "eager", "compiled"),
    [
        ({}, "off", "off"),
        ({"protocol": "upstream"}, "raises", "raises"),
        ({"protocol": "upstream", "max_autotune": True}, "raises", "off"),
        ({"bitwise": ("rerun",)}, "warns", "warns"),
    ],
    ids=str,
)
def test_deterministic_algorithms_are_on_only_where_bits_must_repeat(card, config, eager, compiled):
    seen = []

    @torch.compiler.disable
    def note():
        seen.append(["off", "warns", "raises"][torch.get_deterministic_debug_mode()])

    result = check(lambda x: (note(), x.sin())[1], randn(3), device=card.kind, **config)
    assert (result.status, seen[0], seen[-1]) == (Status.PASS, eager, compiled)


def test_upstream_spares_some_models_deterministic_algorithms():
    config = Configuration(device="cuda", protocol="upstream")
    jobs = [Job(Cell("torchbench", model, config)) for model in ("resnet18", "alexnet")]
    assert [options_for(job).is_deterministic for job in jobs] == [True, False]


@pytest.mark.parametrize("card", ["cuda"], indirect=True)
@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_max_autotune_times_its_kernels_on_a_card(card, protocol):
    tuned = {"backend": "inductor", "max_autotune": True, "freezing": True, "protocol": protocol}
    result = check(nn.Linear(32, 32), randn(8, 32), device="cuda", **tuned)
    assert (result.status, result.counters["autotunings"] > 0) == (Status.PASS, True)


def test_upstream_waits_for_an_exported_models_kernels(card):
    card.module.synchronize.reset_mock()
    exported = {"backend": "inductor", "export": True, "protocol": "upstream", "device": card.kind}
    assert check(nn.Tanh(), randn(3), **exported).status is Status.PASS
    before_the_last = [None] * (card.module.synchronize.call_count - 1)
    card.module.synchronize.side_effect = [*before_the_last, RuntimeError("device-side assert")]
    assert check(nn.Tanh(), randn(3), **exported).status is Status.FAIL_TO_RUN


def test_a_diagnosis_makes_no_trial_on_a_card_that_is_spoilt(card):
    job = Job(Cell("test_it.py", "model", Configuration(device=card.kind, backend="eager")))
    with open_for_diagnosis(job, lambda job: Loaded(Workload(torch.sin, (randn(3),)))) as prepared:
        assert try_compiled(prepared).result.status is Status.PASS
        card.module.synchronize.side_effect = RuntimeError("an illegal memory access")
        with pytest.raises(CardSpoilt):
            try_compiled(prepared)


def test_a_diagnosis_script_takes_the_cells_card_flags_and_generator(card, monkeypatch):
    monkeypatch.setattr(torch, card.kind, card.module)
    settings = {"device": card.kind, "card": 6, "deterministic": True, "torch_config": {}}
    settings |= {"threads": torch.get_num_threads(), "emulate": None}
    script = script_body._Reproduction(settings, "", None)
    with flags.repeatable_libraries(), deterministic_algorithms(False):
        script.set_flags()
        assert torch.are_deterministic_algorithms_enabled()
    card.module.set_device.assert_called_once_with(2)  # This machine has only four.
    before = script.random_state()
    card.module.get_rng_state.return_value = torch.ones(8, dtype=torch.uint8)
    assert script.random_state() != before


def test_the_script_of_an_emulated_cell_goes_to_the_gpu_only_if_told(monkeypatch):
    settings = {"device": "cpu", "card": 0, "emulate": "cuda"}
    assert script_body._Reproduction(settings, "", None).device.type == "cpu"
    monkeypatch.setattr("sys.argv", ["repro.py", "--on-gpu"])
    script = script_body._Reproduction(settings, "", None)
    assert (script.device.type, script.settings["emulate"]) == ("cuda", None)


def test_an_allocation_that_failed_is_noticed_even_if_it_was_caught(card):
    assert not open_device(card.kind).ran_out_of_memory()
    card.module.memory_stats.return_value = {"num_ooms": 1}
    assert open_device(card.kind).ran_out_of_memory()


def test_the_probe_builds_a_real_kernel_and_words_a_missing_toolchain(card):
    assert why_nothing_compiles(card.kind, "default", {}) is None
    missing = OSError("CUDA_HOME environment variable is not set")
    with mock.patch("torch._inductor.graph.GraphLowering.codegen", side_effect=missing):
        assert f"OSError: {missing}" in why_nothing_compiles(card.kind, "default", {})


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch for CUDA")
def test_cublas_splits_no_sum_while_batches_are_compared():
    def settings():
        cuda = torch.backends.cuda
        splits = cuda.matmul.allow_bf16_reduced_precision_reduction_split_k
        return splits, cuda.preferred_blas_library().name

    before = settings()
    with open_device("cuda").batch_invariant_libraries():
        assert settings() == (False, "Cublaslt")
    assert settings() == before != (False, "Cublaslt")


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

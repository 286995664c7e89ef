"""The check, called in the caller's own process. It must leave everything as it found it."""

import copy
import itertools
import os
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters, get_compilation_metrics

from pytest_inductor_accuracy import Workload
from pytest_inductor_accuracy.check.check_options import CheckOptions
from pytest_inductor_accuracy.check.pipeline import check_workload
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.result import Result, Status
from pytest_inductor_accuracy.core.upstream_rules import UpstreamRules
from tests.checking import Stateful, compiling, randn


def check(model, *inputs, **config):
    config = Configuration(backend="eager", **config)
    rules = UpstreamRules(tolerance=1e-4) if config.protocol == "upstream" else None
    options = CheckOptions(config, threads=torch.get_num_threads() + 1, upstream_rules=rules)
    return check_workload(Workload(model, inputs), options)


def readable(getter):
    try:
        return getter()
    except RuntimeError:  # torch refuses its older TF32 getters once the newer setters are used.
        return "mixed"


def global_state():
    backends = torch.backends
    precisions = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
        "torch's random": (torch.get_rng_state().tolist(), torch.seed, torch.random.seed),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.get_default_dtype()),
        "deterministic": (backends.cudnn.deterministic, backends.mkldnn.deterministic),
        "benchmark": backends.cudnn.benchmark,
        "older tf32": [readable(torch.get_float32_matmul_precision), readable(cudnn_allows_tf32)],
        "newer tf32": [part.fp32_precision for part in precisions],
        "cublas": os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        "dynamo": (torch._dynamo.config.recompile_limit, torch._dynamo.config.verbose),
        "inductor": (torch._inductor.config.fallback_random, torch._inductor.config.deterministic),
        "compilations": get_compilation_metrics(),
    }


def cudnn_allows_tf32():
    return torch.backends.cudnn.allow_tf32


@pytest.fixture(params=["default", "older switches", "newer switches"])
def users_settings(request):
    if request.param == "older switches":
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
    elif request.param == "newer switches":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = False, True


def raising_on_call(number, error):
    calls = itertools.count(1)

    @torch.compiler.disable
    def maybe_raise():
        if next(calls) == number:
            raise error

    return lambda x: (x.sin(), maybe_raise())


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (1, Status.FAIL_ACCURACY)])
def test_global_state_is_restored(users_settings, protocol, fault, status):
    model = Stateful(lambda self, x: self.drop(x) + fault * compiling(), drop=nn.Dropout())
    before = global_state()
    assert check(model, randn(9), protocol=protocol).status is status
    assert global_state() == before


# Two calls each of the first eager, the second eager, the fp64 and the compiled run.
@pytest.mark.parametrize("call", [1, 3, 5, 7])
@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_ctrl_c_gets_through_every_run_and_global_state_is_restored(protocol, call):
    before = global_state()
    with pytest.raises(KeyboardInterrupt):
        check(raising_on_call(call, KeyboardInterrupt), randn(3), protocol=protocol)
    assert global_state() == before


def test_the_callers_counts_are_kept_but_not_taken_for_the_checks():
    counters["graph_break"]["the caller's"] = 5
    assert check(torch.sin, randn(3)).counters["graph_breaks"] == 0
    assert counters["graph_break"].pop("the caller's") == 5


def test_the_callers_counts_are_kept_when_the_check_ends_before_it_compiles():
    counters["graph_break"]["the caller's"] = 5
    assert check(raising_on_call(1, ValueError), randn(3)).status is Status.EAGER_1ST_RUN_FAIL
    assert counters["graph_break"].pop("the caller's") == 5


def test_the_caller_gets_none_of_the_checks_compiled_code():
    assert check(Stateful(lambda self, x: x.sin()), randn(3)).counters["unique_graphs"] == 1
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Stateful.forward.__code__)


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("given", [lambda model: model, lambda model: model.forward])
def test_the_callers_model_and_inputs_are_left_alone(mode, given):
    layers = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model, images = layers.train(mode == "inference"), randn(2, 3, 5, 5)
    before = copy.deepcopy((model.state_dict(), images))
    result = check(given(model), images, mode=mode, dtype="bfloat16", channels_last=True)
    assert result.status is Status.PASS
    after = (model.state_dict(), images)
    torch.testing.assert_close(after, before, rtol=0, atol=0, check_stride=True)
    assert {module.training for module in model.modules()} == {mode == "inference"}
    assert all(weight.grad is None for weight in model.parameters())


def test_a_model_with_a_lock_or_lazy_weights_is_left_alone_too():
    def forward(self, x):
        return self.layer(self.total.add_(x))

    model = Stateful(forward, total=torch.zeros(3), layer=nn.LazyLinear(2), lock=threading.Lock())
    assert check(model, randn(3), dtype="bfloat16").status is Status.PASS
    assert model.total.dtype == torch.float32 and not model.total.any()
    assert model.layer.has_uninitialized_params()


def test_the_upstream_protocol_needs_its_rules():
    with pytest.raises(ValueError, match="upstream_rules"):
        CheckOptions(Configuration(protocol="upstream"))


def test_flags_that_torchs_test_utilities_have_frozen_are_set_and_restored(monkeypatch):
    switches = torch.backends.flags_frozen.__globals__
    monkeypatch.setitem(switches, "__allow_nonbracketed_mutation_flag", False)
    assert torch.backends.flags_frozen()
    before = global_state()
    assert check(torch.sin, randn(3)).status is Status.PASS
    assert global_state() == before and torch.backends.flags_frozen()


@pytest.mark.parametrize("protocol", ["strict", "upstream"])
def test_a_models_stop_iteration_is_reported_as_itself(protocol):
    result = check(lambda x: next(iter(())), randn(3), protocol=protocol)
    assert (result.status, result.reason) == (Status.EAGER_1ST_RUN_FAIL, "StopIteration")


def test_a_result_with_a_numpy_multiplier_can_be_sent_on():
    options = CheckOptions(Configuration(backend="eager"))
    result = check_workload(Workload(torch.sin, (randn(3),)), options, np.sqrt(20))
    assert Result.from_dict(result.to_dict()).resolution == result.resolution > 0

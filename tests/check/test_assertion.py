"""`assert_compiles_accurately`. test_library.py shows that torch's settings are left alone."""

import copy
import re
import unittest

import pytest
import torch
from torch import distributed, nn

from pytest_inductor_accuracy import assert_compiles_accurately
from pytest_inductor_accuracy.check.runs import recorder
from tests.checking import Stateful, compiling, mlp, off_by_a_percent, randn


def passes_and_catches_a_fault(model, inputs, **keywords):
    passed = assert_compiles_accurately(model, inputs, backend="aot_eager", **keywords)
    with pytest.raises(AssertionError, match=r"^fail_accuracy: "):
        assert_compiles_accurately(model, inputs, backend=off_by_a_percent, **keywords)
    return passed


def test_a_pass_gives_its_resolution_and_leaves_the_model_alone():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(8))
    before = copy.deepcopy(model.state_dict())

    def penalised(outputs):
        return outputs.square().mean() + sum(w.square().sum() for w in model.parameters())

    passed = passes_and_catches_a_fault(model, (randn(4, 8),), mode="training", loss=penalised)
    assert 1e-5 <= passed.resolution < 1e-3 and passed.notes == []
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())


def test_a_debugger_finds_the_wrong_tensors_where_it_stops():
    x = randn(4, 8)
    with pytest.raises(AssertionError, match="RMSE") as raised:
        assert_compiles_accurately(torch.sin, (x,), backend=off_by_a_percent)
    at_hand = raised.traceback[-1].frame.f_locals
    assert at_hand["compiled"].equal(x.sin() * 1.01) and at_hand["eager"].equal(x.sin())
    assert at_hand["reference"].equal(x.double().sin())


def test_a_weak_pass_warns():
    with pytest.warns(UserWarning, match="weak: "):
        passed = assert_compiles_accurately(torch.argmax, (randn(9),), backend="eager")
    assert passed.resolution is None


def test_only_a_verdict_is_an_assertion_error(monkeypatch):
    def raising(error):
        def model(x):
            raise error

        return assert_compiles_accurately(model, (randn(3),))

    with pytest.raises(AssertionError, match="eager_1st_run_fail: KeyError") as raised:
        raising(KeyError("x"))
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(unittest.SkipTest):
        raising(unittest.SkipTest())
    monkeypatch.setattr(recorder, "find_aliases", None)
    with pytest.raises(RuntimeError, match="the check itself failed"):
        assert_compiles_accurately(torch.sin, (randn(3),))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"mode": "train"}, "Did you mean training"),
        ({"dtype": "all"}, "unknown dtype"),
        ({"device": "gpu"}, "unknown device"),
        ({"backend": "inductr"}, "Did you mean inductor"),
        ({"multiplier": 0}, "positive"),
        ({"wrapper": "aoti", "compile": torch.compile}, "cannot take compile="),
        ({"wrapper": "aoti", "mode": "training"}, "inference only"),
        ({"program": 3}, "must be a function"),
    ],
)
def test_a_wrong_keyword_is_refused(keywords, words):
    with pytest.raises((ValueError, TypeError), match=words):
        assert_compiles_accurately(torch.sin, (randn(3),), **keywords)


def test_the_callers_autocast_and_inference_mode_are_taken_into_account():
    model = mlp()
    with torch.autocast("cpu"), torch.inference_mode():
        passed = assert_compiles_accurately(model, (randn(4, 8),), mode="training", backend="eager")
        assert torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    assert passed.resolution > 2**-8 and passed.notes == []


def test_a_model_that_refuses_to_be_copied_is_put_back_as_it_was():
    class Unique(Stateful):
        def __deepcopy__(self, memo):
            raise LookupError

    def forward(self, x):
        self.seen.append(x.sum())
        self.total.add_(x.sum(0))
        return self.net(x) * (1 + self.fault * compiling())

    model = Unique(forward, net=mlp(), total=torch.zeros(8), seen=[], fault=0)
    before = copy.deepcopy(model.state_dict())
    model.net[0].bias.grad = torch.ones(16)
    keywords = {"backend": "eager", "mode": "training", "compile": nn.Module.compile}
    assert_compiles_accurately(model, (randn(4, 8),), dtype=torch.bfloat16, **keywords)
    model.fault = 0.01
    with pytest.raises(AssertionError, match=r"off by 0\.01"):
        assert_compiles_accurately(model, (randn(4, 8),), **keywords)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.seen == [] and "_compiled_call_impl" not in vars(model)
    assert model.net[0].weight.grad is None and model.net[0].bias.grad.equal(torch.ones(16))


OUTSIDE = nn.BatchNorm1d(8)


def test_a_global_module_is_put_back_too_and_its_unchecked_gradients_are_pointed_out():
    inputs = (randn(4, 8).requires_grad_(),)
    with pytest.warns(UserWarning, match=r"outside the model were not compared \(BatchNorm1d\)"):
        passes_and_catches_a_fault(lambda x: OUTSIDE(x), inputs, mode="training")
    assert OUTSIDE.num_batches_tracked == 0 and OUTSIDE.weight.grad is None


def test_a_functional_call_leaves_the_module_its_own_weights():
    def call(weights, x):
        return torch.func.functional_call(OUTSIDE, weights, x)

    own = OUTSIDE.weight
    passes_and_catches_a_fault(call, (dict(OUTSIDE.named_parameters()), randn(4, 8)))
    assert OUTSIDE.weight is own


def test_the_callers_settings_hold_and_those_of_a_program_are_undone():
    config, seen = torch._inductor.config, []

    def backend(graph, inputs):
        seen.append(config.freezing)
        return graph

    def program(model, x):
        config.coordinate_descent_tuning = True
        yield model(x)

    with config.patch(freezing=True):
        assert_compiles_accurately(mlp(), (randn(4, 8),), program=program, backend=backend)
    assert seen == [True] and not config.coordinate_descent_tuning


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield distributed.init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def test_fresh_seeds_repeat_once_a_process_group_has_made_dynamo_forget_its_rules(mesh):
    from torch._dynamo.trace_rules import get_torch_obj_rule_map

    def forward(x):
        torch.seed()
        return x.sin() + torch.rand(64)

    assert assert_compiles_accurately(forward, (randn(64),), backend="eager").resolution < 2e-5
    assert torch.seed in get_torch_obj_rule_map()


def test_a_tensor_parallel_model(mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), mesh, plan)
    assert passes_and_catches_a_fault(model, (randn(4, 8),), mode="training").notes == []


@pytest.mark.filterwarnings("ignore:mostly eager")
def test_a_fully_sharded_model(mesh):
    from torch.distributed.fsdp import fully_shard

    model, x = fully_shard(Stateful(lambda self, x: self.net(x), net=mlp()), mesh=mesh), randn(4, 8)
    expected = model(x).detach()
    passed = passes_and_catches_a_fault(model, (x,), mode="training")
    assert re.match("the model cannot be copied.*the reference is eager$", passed.notes[0])
    assert_compiles_accurately(model, (x,), mode="training")  # FSDP frees what the kernels read.
    with pytest.raises(TypeError, match="as_given"):
        assert_compiles_accurately(model, (x,), dtype="bfloat16")
    with pytest.raises(AssertionError, match="eager_1st_run_fail"):
        assert_compiles_accurately(model, (randn(4, 3),))
    assert model(x).equal(expected)

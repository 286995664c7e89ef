import pytest
import torch
from torch import nn
from torch._dynamo.utils import same

from pytest_inductor_accuracy.catalog import upstream_rules
from pytest_inductor_accuracy.check.compare.same import disagreement
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.result import Status
from tests.checking import Stateful, check, compiling, randn
from tests.seeded import event, given, settings, st


@st.composite
def runs_of_one_tensor(draw):
    """(eager, compiled, fp64), with errors on both sides of every threshold."""
    shape = draw(st.sampled_from([(), (7,), (400,), (999,), (40, 50), (30, 40, 1, 1)]))
    seed = draw(st.integers(0, 1000))
    exact = randn(shape, seed=seed).double()
    noise = 10.0 ** draw(st.integers(-7, -1))
    eager = exact + noise * randn(shape, seed=seed + 1)
    compiled = exact + noise * draw(st.floats(0, 12)) * randn(shape, seed=seed + 2)
    for run in draw(st.sampled_from([(), (), (), (compiled,), (eager,), (eager, compiled)])):
        run.view(-1)[0] = torch.nan
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    return eager.to(dtype), compiled.to(dtype), exact


@settings(max_examples=300)
@given(
    st.lists(runs_of_one_tensor(), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {
            "tol": st.sampled_from([1e-4, 1e-3, 1e-2, 8e-2]),
            "equal_nan": st.booleans(),
            "use_larger_multiplier_for_smaller_tensor": st.booleans(),
        }
    ),
)
def test_the_verdict_and_the_named_tensor_are_those_of_same(tensors, options):
    runs = [{"out": list(run), "n": None} for run in zip(*tensors, strict=True)]
    mismatch = disagreement(*runs, **options)
    event(f"passes: {mismatch is None}")
    assert (mismatch is None) == same(*runs, **options)
    if mismatch:
        first = next(i for i, leaf in enumerate(tensors) if not same(*leaf, **options))
        assert mismatch.key[1] == f"output['out'][{first}]"


@settings(max_examples=25)
@given(st.integers(-24, -4), st.sampled_from([5, 2000]), st.sampled_from(["float32", "float16"]))
def test_a_whole_cell_agrees_with_same(exponent, size, dtype):
    error, x = 10 ** (exponent / 4), randn(size).to(getattr(torch, dtype))
    expected = same(
        x.sin(), x.sin() + error, x.double().sin(), tol=1e-4 if dtype == "float32" else 1e-3
    )
    result = check(lambda x: x.sin() + error * compiling(), x, dtype=dtype, protocol="upstream")
    assert result.status is (Status.PASS if expected else Status.FAIL_ACCURACY)


def test_training_compiles_the_whole_step_and_is_blind_to_small_gradients():
    def with_gain(size):
        def forward(self, x):
            gain = self.gain.detach() if compiling() else self.gain
            return self.layer(x) + size * gain

        model = Stateful(forward, layer=nn.Linear(8, 8), gain=nn.Parameter(torch.ones(8)))
        return check(model, randn(4, 8), mode="training", protocol="upstream")

    blind, seeing = with_gain(1e-6), with_gain(1)
    assert blind.status is Status.PASS
    assert blind.counters["graph_breaks"] > 0  # At the call of backward().
    assert "['gradients']['gain.grad']" in seeing.reason
    assert "RMSE (res-fp64): 1.25000e-01" in seeing.detail


@pytest.mark.parametrize(
    ("cell_id", "tolerance"),
    [
        ("huggingface::BertForMaskedLM::inference-amp_bf16-static-default-cpu", 1e-3),
        ("huggingface::BertForMaskedLM::training-float32-static-default-cpu", 1e-2),
        ("huggingface::GPT2ForSequenceClassification::inference-float32-static-cpp-cpu", 5e-3),
        ("huggingface::GPT2ForSequenceClassification::inference-float32-static-cpp-cuda", 4e-3),
        ("huggingface::MT5ForConditionalGeneration::training-float32-static-cpp-cpu", 2e-2),
        ("timm::adv_inception_v3::inference-float32-static-cpp-cpu-freezing", 8e-2),
        ("timm::beit_base_patch16_224::training-float32-static-cpp-cpu", 0.16),
        ("torchbench::resnet18::training-float32-static-cpp-cpu", 1e-4),
        ("torchbench::resnet18::training-float32-static-cpp-xpu", 1e-3),
        ("torchbench::drq::inference-bfloat16-static-cpp-cpu", 1e-2),
        ("torchbench::yolov3::inference-amp_bf16-static-cpp-cpu", 8e-2),
    ],
)
def test_upstreams_tolerances(cell_id, tolerance):
    assert upstream_rules(Cell.from_id(cell_id)).tolerance == tolerance


def test_a_users_model_takes_no_exception_meant_for_its_namesake():
    config = Configuration(dtype="bfloat16")
    assert upstream_rules(Cell("test_it.py", "drq", config)).tolerance == 1e-4

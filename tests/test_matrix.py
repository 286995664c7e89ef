import pytest

from pytest_inductor_accuracy import Workload, accuracy_model
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import (
    AXES,
    LAST_SWITCHES,
    SWITCHES,
    Configuration,
    multiply,
    parse_axis,
)
from pytest_inductor_accuracy.core.errors import InputError
from tests.seeded import given, st

configurations = st.builds(
    Configuration,
    **{axis: st.sampled_from(values) for axis, values in AXES.items()},
    **{switch: st.booleans() for switch in (*SWITCHES, *LAST_SWITCHES)},
    threads=st.none() | st.integers(1, 256),
    batch_size=st.none() | st.integers(1, 4096),
    backend=st.sampled_from(["inductor", "aot_eager", "my.backends:fast"]),
    scale=st.sampled_from(["full", "small"]),
    protocol=st.sampled_from(["strict", "upstream"]),
    optimizer=st.sampled_from([None, "sgd", "adamw"]),
    bitwise=st.sampled_from([(), ("rerun",), ("warm", "batch", "eager")]),
    emulate=st.sampled_from([None, "cuda"]),
)


@given(configurations)
def test_an_id_says_everything_about_its_cell(config):
    cell = Cell("huggingface", "Qwen/Qwen3-0.6B", config)
    assert Cell.from_id(cell.id, config.backend) == cell
    assert Cell.from_dict(cell.to_dict()) == cell


def test_variants_stand_in_a_fixed_order():
    config = Configuration(
        **dict.fromkeys(SWITCHES, True),
        threads=1,
        batch_size=64,
        backend="a.b:c",
        scale="small",
        protocol="upstream",
        fullgraph=True,
        kv_cache=True,
        optimizer="adamw",
        explore=True,
        export=True,
        bitwise=("rerun", "batch"),
    )
    assert config.name == (
        "inference-float32-static-default-cpu-freezing-max_autotune-cudagraphs-channels_last"
        "-pretrained-threads1-batch64-backend_a_b_c-small-upstream-fullgraph"
        "-export-kv_cache-adamw-explore-bitwise_rerun-bitwise_batch"
    )


def test_impossible_combinations_are_left_out():
    axes = {**AXES, "dtype": ["float32"], "shape": ["static"], "device": ["cpu"]}
    names = [(config.mode, config.wrapper) for config in multiply(axes, Configuration())]
    assert len(names) == 5
    assert ("training", "aoti") not in names


def test_ordinary_tests_are_not_cells():
    assert Cell.from_id("test_a.py::TestB::test_c[inference-float32]") is None


def test_a_bare_tensor_is_refused_as_inputs():
    with pytest.raises(TypeError, match=r"write \(x,\)"):
        Workload(print, object())


def test_the_decorator_checks_its_keywords_and_function():
    with pytest.raises(InputError, match="Did you mean training"):
        accuracy_model(mode="traning")
    with pytest.raises(InputError, match="positive"):
        accuracy_model(multiplier=float("inf"))
    with pytest.raises(TypeError, match="decorates a function"):
        accuracy_model(Workload)


def test_all_stands_beside_other_devices_and_is_suggested():
    assert parse_axis("device", "NPU, all") == ("cpu", "cuda", "xpu", "npu")
    assert parse_axis("device", "mps,cpu") == ("mps", "cpu")
    with pytest.raises(InputError, match="Did you mean all"):
        parse_axis("dtype", "al")

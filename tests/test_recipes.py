"""The recipes in examples/ pass under Inductor, and fail with a fault of 1% in float32."""

import runpy

import pytest
import torch._inductor.compile_fx

from pytest_inductor_accuracy import assert_compiles_accurately
from tests.checking import off_by_a_percent
from tests.conftest import CHECKOUT


def declared(builder, dtype):
    torch.manual_seed(0)
    assert_compiles_accurately(**vars(builder()), dtype=dtype)


def unittest_case(case):
    case("test_compiles_accurately").debug()


RECIPES = {
    "llm_decoding": lambda names: declared(names["llm"], "float32"),
    "training_loop": lambda names: names["test_training_loop"](),
    "diffusers_regional": lambda names: names["test_flux_blocks"](),
    "torchao_int8": lambda names: declared(names["int8_weights"], "as_given"),
    "unittest_mixin": lambda names: unittest_case(names["GatedUnitTest"]),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_passes_and_catches_a_fault(recipe, monkeypatch):
    names = runpy.run_path(CHECKOUT / f"examples/test_{recipe}.py")
    torch.manual_seed(0)
    RECIPES[recipe](names)
    monkeypatch.setattr(
        torch._inductor.compile_fx,
        "compile_fx",
        lambda graph, inputs, **options: off_by_a_percent(graph, inputs),
    )
    with pytest.raises(AssertionError, match=r"^fail_accuracy: "):
        RECIPES[recipe](names)

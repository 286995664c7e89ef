"""`--kv-cache`, `--optimizer` and `--explore` reach faults that a built-in model's calls do not."""

import pytest
import torch

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.child.cells import check_cell, open_for_diagnosis
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import Configuration
from pytest_inductor_accuracy.core.job import Job
from pytest_inductor_accuracy.core.result import Status
from pytest_inductor_accuracy.diagnosis import script
from pytest_inductor_accuracy.suites import huggingface
from tests.checking import check, mlp, randn, wrong_when

LLAMA = "meta-llama/Llama-3.2-1B"


def wrong_cache_position(graph, example_inputs):
    """A decoding step writes over the token before its own."""
    for node in graph.graph.find_nodes(op="call_method", target="index_copy_"):
        if node.args[2].meta["example_value"].numel() == 1:
            with graph.graph.inserting_before(node):
                node.update_arg(2, graph.graph.call_function(torch.sub, (node.args[2], 1)))
    graph.recompile()
    return graph.forward


def stale_step_count(graph, example_inputs):
    """The optimizer's count is not written back, so each step takes itself for the first."""
    counts = [tensor for name, tensor in graph.named_buffers() if "step" in name]

    def run(*args):
        outputs = graph(*args)
        for count in counts:
            count.zero_()
        return outputs

    return run


def wrong_unless_one_row(graph, example_inputs):
    return wrong_when(lambda ids, *rest: len(ids) > 1)(graph, example_inputs)


def job(model, backend="eager", **config):
    return Job(Cell("huggingface", model, Configuration(backend=backend, scale="small", **config)))


@pytest.mark.parametrize("model", ["ElectraForCausalLM", "T5Small", "google/gemma-2-2b"])
def test_decoding_gives_the_logits_of_one_pass_over_all_tokens(model):
    config = Configuration(scale="small", kv_cache=True)
    workload = huggingface.build(catalog.recipe("huggingface", model), config)
    network, inputs = workload.model.eval(), workload.inputs
    tokens = torch.cat([inputs["prompt"], *inputs["tokens"]], 1)
    name = "decoder_input_ids" if inputs["source"] else "input_ids"
    with torch.no_grad():
        steps = [step["logits"] for step in workload.program(network, **inputs)]
        whole = network(**inputs["source"], **{name: tokens}).logits
    assert [step.shape[1] for step in steps] == [60, 1, 1, 1, 1]
    torch.testing.assert_close(torch.cat(steps, 1), whole, rtol=1e-3, atol=1e-4)


def test_only_decoding_catches_a_wrong_cache_position():
    backend = f"{__name__}:wrong_cache_position"
    assert check_cell(job(LLAMA, backend)).status is Status.PASS
    result = check_cell(job(LLAMA, backend, kv_cache=True))
    assert result.status is Status.FAIL_ACCURACY
    assert result.reason.endswith("on yield 2")
    assert "output['cache'][0]['keys']" in result.detail


def test_a_graph_after_the_first_decoding_step_is_noted():
    def decoder(tokens):
        def program(model, x):
            yield from (model(x, token) for token in tokens)

        return check(lambda x, word: x * len(word), randn(3), program=program, kv_cache=True)

    assert decoder(["prefill", "step", "step", "step"]).notes == []
    (note,) = decoder(["prefill", "step", "step", "other"]).cautions
    assert str(note).startswith("recompiled: yield 4 needed a new graph")


def test_only_an_optimizer_catches_a_stale_step_count():
    def train(backend, **config):
        return check(mlp(), randn(4, 8), mode="training", backend=backend, **config)

    stale = f"{__name__}:stale_step_count"
    assert train(stale).status is Status.PASS
    assert train("eager", optimizer="adamw").status is Status.PASS
    result = train(stale, optimizer="adamw")
    assert result.status is Status.FAIL_ACCURACY
    assert "of its update" in result.reason and result.reason.endswith("on yield 2")


@pytest.mark.parametrize(
    "variant", [{"kv_cache": True}, {"optimizer": "sgd", "mode": "training"}], ids=str
)
def test_a_script_brings_the_program_along(tmp_path, variant):
    small = job("ElectraForCausalLM", **variant)
    with open_for_diagnosis(small) as prepared:
        script.write(tmp_path, small, prepared, "", None)
    names = {"__name__": "repro", "__file__": str(tmp_path / "repro.py")}
    text = (tmp_path / "repro.py").read_text()
    assert "import pytest_inductor" not in text and "from pytest_inductor" not in text
    # It is the script's eager run that needs the program.
    exec(
        text.replace('if __name__ == "__main__":\n    sys.exit(', "made = (").replace(
            ").run())", "))"
        ),
        names,
    )
    steps = {index for index, _ in names["made"].observe("eager")[0]}
    assert len(steps) == (5 if "kv_cache" in variant else 3)


def test_a_built_in_model_is_explored_briefly():
    result = check_cell(job("ElectraForQuestionAnswering", explore=True))
    assert result.status is Status.PASS
    assert result.exploration.compilations == 1
    assert any("on calls" in words for words in result.exploration.tried)


def test_a_brief_exploration_leaves_a_batch_of_one():
    backend = f"{__name__}:wrong_unless_one_row"
    assert check_cell(job("ElectraForCausalLM", backend)).status is Status.PASS
    result = check_cell(job("ElectraForCausalLM", backend, explore=True))
    assert result.status is Status.FAIL_ACCURACY
    assert str(result.trigger).endswith("at size 2, on call 1")

"""Models as people really compile them: with compiled parts, by a function, and in programs."""

import copy
import functools
import itertools
import pickle
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

from pytest_inductor_accuracy.check.runs import recorder
from pytest_inductor_accuracy.core.result import Status
from tests.checking import OFF_BY_A_PERCENT, Stateful, check, compiling, mlp, randn

passes_unless_faulty = pytest.mark.parametrize(
    ("backend", "status"), [("eager", Status.PASS), (OFF_BY_A_PERCENT, Status.FAIL_ACCURACY)]
)


class DoubledWhenCompiled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * (2.0 if compiling() else 1.0)


class WrongBackward(nn.Linear):
    def forward(self, x):
        return DoubledWhenCompiled.apply(super().forward(x))


def forward_compiled(model):
    model.forward = torch.compile(model.forward)
    return model


def forward_wrapped(model):
    inner = model.forward
    model.forward = lambda x: inner(x)
    return model


def compiled_in_place(model):
    model.compile()
    return model


def held_by_an_object(model):
    test = types.SimpleNamespace(model=model, unused=torch.compile(nn.ReLU()))
    return lambda x: test.model(x)


HOLDERS = {
    "forward compiled": forward_compiled,
    "forward wrapped": forward_wrapped,
    "compiled in place": compiled_in_place,
    "compiled whole": torch.compile,
    "compiled part": lambda model: nn.Sequential(torch.compile(model)),
    "compiled method": lambda model: torch.compile(model.forward),
    "closure": lambda model: lambda x: model(x),
    "default": lambda model: lambda x, layers=(model,): layers[0](x),
    "partial": lambda model: functools.partial(lambda layer, x: layer(x), model),
    "object": held_by_an_object,
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_wrong_gradient_is_found_however_the_model_is_held(hold):
    result = check(hold(WrongBackward(8, 8)), randn(4, 8), mode="training")
    assert result.status is Status.FAIL_ACCURACY
    assert ".weight.grad is off by 1 of its RMS" in result.reason


def test_compiled_parts_keep_their_own_options():
    blocks = [Stateful(lambda self, x: x + self.layer(x).relu(), layer=mlp()) for _ in range(2)]
    for block in blocks:
        block.compile(options={"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})
    result = check(nn.Sequential(*blocks), randn(4, 8), backend="inductor")
    assert result.status is Status.FAIL_ACCURACY


def test_a_compiled_part_that_is_never_called_does_not_count():
    model = mlp()
    model.unused = torch.compile(torch.sin)
    assert check(model, randn(4, 8), backend=OFF_BY_A_PERCENT).status is Status.FAIL_ACCURACY


def test_a_backend_that_the_model_names_itself_is_kept_and_noted():
    result = check(torch.compile(mlp(), backend="aot_eager"), randn(4, 8), backend=OFF_BY_A_PERCENT)
    assert (result.status, result.notes) == (
        Status.PASS,
        ["the model chose its own backend: aot_eager"],
    )


def replace_layers(model):
    model[0], model[2] = torch.compile(model[0]), torch.compile(model[2])


@passes_unless_faulty
@pytest.mark.parametrize("how", [replace_layers, lambda model: torch.compile(model.forward)])
def test_a_workload_compiles_its_own_copy(how, backend, status):
    model = mlp()
    assert check(model, randn(4, 8), compile=how, mode="training", backend=backend).status is status
    assert type(model[0]) is nn.Linear


def breaks_once(x):
    x = x.sin()
    print(end="")
    return x.cos()


def test_a_graph_break_has_its_reason_and_line_and_fails_only_under_fullgraph():
    result = check(breaks_once, randn(3))
    (found,) = result.graph_break_reasons
    assert (found.file, found.line) == (__file__, breaks_once.__code__.co_firstlineno + 2)
    assert "print" in found.reason
    assert (result.status, result.notes, result.compiled_share) == (Status.PASS, [], 1)
    for how in (
        {"fullgraph": True},
        {"fullgraph": True, "compile": torch.compile},
        {"compile": functools.partial(torch.compile, fullgraph=True)},
    ):
        assert check(breaks_once, randn(3), **how).status is Status.FAIL_TO_RUN


def leaves_early(self, x):
    x = self.scale(x)
    for _ in range(10):
        x = x.tanh()
        if x.abs().max() > 100:
            break
    return x


def test_a_model_that_runs_mostly_or_wholly_in_eager_says_why():
    result = check(Stateful(leaves_early, scale=lambda x: x * 2), randn(3))
    assert (result.status, result.compiled_share) == (Status.PASS, 1 / 41)
    assert str(result.notes[0]).startswith(
        "mostly eager: 2% of its operators ran compiled; graph b"
    )
    result = check(Stateful(leaves_early, scale=lambda x: x), randn(3))
    assert result.status is Status.NOT_COMPILED
    assert f"{__file__}:{leaves_early.__code__.co_firstlineno + 4}: Data-dep" in result.detail


@pytest.mark.parametrize("graphs", [8, 9])
def test_more_compilations_than_dynamo_allows_by_default_are_noted(graphs):
    first, *later = [(randn(3), "r" * length) for length in range(graphs)]
    result = check(lambda x, text: x * len(text), *first, more=later)
    assert any("was compiled 9 times" in note.text for note in result.cautions) == (graphs == 9)


def test_a_pass_on_integers_alone_is_weak():
    assert str(check(lambda x: x.argmax(1), randn(4, 8)).notes[0]).startswith("weak: ")
    assert not check(lambda x: (x.argmax(1), x * 2), randn(4, 8)).notes


def test_training_that_compares_no_gradient_fails():
    for model in (mlp().requires_grad_(False), Stateful(lambda self, x: x.sin(), unused=mlp())):
        result = check(model, randn(4, 8), mode="training")
        assert result.status is Status.EAGER_1ST_RUN_FAIL
        assert "no gradient and no updated weight" in result.reason


def steps_of(optimizer, loss=lambda outputs: outputs.float().square().mean(), rate=lambda: 1e-3):
    def program(model, x):
        stepper = optimizer(model.parameters(), rate())
        for _ in range(2):
            loss(model(x)).backward()
            stepper.step()
            stepper.zero_grad()
            yield

    return program


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (0.01, Status.FAIL_ACCURACY)])
def test_a_small_update_is_held_to_its_own_size(optimizer, fault, status):
    rate = torch.compile(lambda: 1e-3 * (1 + fault * compiling()) * torch.ones(()))
    program = steps_of(optimizer, rate=lambda: float(rate()))
    result = check(mlp(), randn(4, 8), program=program, mode="training")
    assert result.status is status
    assert ("of its update" in result.reason and "on yield 1" in result.reason) == bool(fault)


def test_zeros_for_no_gradient_are_a_note_until_an_optimizer_decays_the_weight():
    def heads():
        return Stateful(lambda self, x: (self.main(x), self.spare(x)), main=mlp(), spare=mlp())

    def loss(outputs):
        return outputs[0].square().sum()

    options = {"mode": "training", "backend": "aot_eager"}
    result = check(heads(), randn(4, 8), loss=loss, **options)
    assert result.status is Status.PASS
    assert "model.spare.0.weight" in result.notes[0] and "model.main" not in result.notes[0]
    result = check(heads(), randn(4, 8), program=steps_of(torch.optim.AdamW, loss), **options)
    assert result.status is Status.FAIL_ACCURACY
    assert result.reason.startswith("model.spare.")


@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (0.01, Status.FAIL_ACCURACY)])
def test_a_model_may_step_its_own_optimizer(fault, status):
    def forward(self, x):
        loss = (self.net(x) * (1 + fault * compiling())).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    model = Stateful(forward, net=nn.Linear(8, 4))
    model.optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    result = check(model, randn(4, 8), mode="training")
    assert result.status is status
    assert result.reason.startswith("model.optimizer.state[model.net." * bool(fault))


@passes_unless_faulty
def test_a_program_gets_one_and_the_same_model_in_every_run(backend, status):
    def program(model, x):
        assert isinstance(model, nn.Sequential)
        yield model(x), model.state_dict(), copy.deepcopy(model)(x)
        reloaded = pickle.loads(pickle.dumps(model))
        model[0].bias = None
        yield model(x), model[:1](x), reloaded(x)

    assert check(mlp(), randn(4, 8), program=program, backend=backend).status is status


def test_a_method_that_calls_the_model_calls_the_compiled_one():
    class Sampler(nn.Linear):
        def generate(self, x):
            return self(self(x))

    def program(model, x):
        yield model.generate(x)

    result = check(Sampler(8, 8), randn(4, 8), program=program, backend=OFF_BY_A_PERCENT)
    assert result.status is Status.FAIL_ACCURACY


def test_autocast_covers_a_programs_calls_to_the_model_and_nothing_else():
    seen = []

    def program(model, x):
        output = torch.compile(lambda x: model(x))(x)
        seen.append((output.dtype, torch.is_autocast_enabled("cpu")))
        yield from (output, model(x))

    assert check(mlp(), randn(4, 8), program=program, dtype="amp_bf16").status is Status.PASS
    assert seen[0] == seen[-1] == (torch.bfloat16, False)


def catching(model, *inputs):
    try:
        yield model(*inputs)
    except Exception as error:
        yield error


def test_an_error_that_eager_raises_must_be_raised_when_compiled():
    def add_to_rows(rows):
        inputs = randn(5, 8), torch.tensor(rows), randn(2, 8)
        function = lambda table, rows, updates: table.index_add(0, rows, updates)  # noqa: E731
        return check(function, *inputs, program=catching, backend="inductor")

    result = add_to_rows([1, -2])
    assert result.status is Status.FAIL_ACCURACY
    assert "but an exception in eager" in result.reason and "out of bounds" in result.detail
    assert add_to_rows([1, 7]).status is Status.PASS


def failing_backend(graph, inputs):
    raise AssertionError("no kernel")


def test_a_compilers_own_error_does_not_pass_for_the_one_that_eager_raises():
    def program(model, x):
        yield torch.compile(torch.sin, backend="eager")(x)
        yield from catching(model, x, torch.tensor([7]))

    backend = f"{__name__}:failing_backend"
    result = check(lambda x, rows: x[rows], randn(3), program=program, backend=backend)
    assert "is an error of the compiler" in result.reason


def test_what_a_program_runs_beside_the_models_forward_counts_as_eager():
    def program(model, x):
        yield model(x), model.decoder(x)

    result = check(Stateful(lambda self, x: x.sin(), decoder=mlp()), randn(4, 8), program=program)
    assert (result.compiled_share, len(result.cautions)) == (1 / 4, 1)


def test_a_program_must_yield_as_often_when_compiled():
    def program(model, x):
        yield from (x, x, x)[: int(model(x))]

    result = check(lambda x: x.sum() * 0 + 2 + compiling(), randn(3), program=program)
    assert "is yielded 3 times in the compiled run, but 2 in eager" in result.reason


def test_a_wrong_program_or_compile_is_explained():
    optimizer = torch.optim.SGD(mlp().parameters())
    for given, words in (
        ({"program": lambda model, x: model(x)}, "must yield"),
        ({"program": lambda model, x: iter(())}, "yields nothing"),
        ({"program": lambda model, x: iter([optimizer.step()])}, "made outside it"),
        ({"program": steps_of(torch.optim.SGD)}, "choose the mode training"),
        ({"compile": lambda model: [None]}, "must return what to call"),
    ):
        result = check(mlp(), randn(4, 8), **given)
        assert result.status is not Status.PASS and not result.status.blames_compiler
        assert words in f"{result.reason} {result.notes}"
    assert check(mlp(), randn(4, 8), program=catching, protocol="upstream").status is Status.SKIPPED


def test_as_given_casts_nothing_and_takes_its_limits_from_the_weights():
    def forward(self, x, scale):
        assert not compiling() or (x.dtype, scale.dtype) == (torch.bfloat16, torch.float32)
        return self.net(x) * scale

    model = Stateful(forward, net=mlp().bfloat16())
    result = check(model, randn(4, 8).bfloat16(), randn(8), dtype="as_given")
    assert (result.status, result.compute_dtype) == (Status.PASS, "bfloat16")


@pytest.mark.parametrize("storage", [torch.float16, torch.bfloat16])
def test_a_cast_that_a_float32_model_asks_for_must_be_made(storage):
    def stored(self, x):
        hidden = self.net(x)
        return (hidden if compiling() and self.dropped else hidden.to(storage).to(x.dtype)) + 1

    def nudged(x):
        """Another float32 run may differ by a step, and so round a few values the other way."""
        return (x.sin() * (1 + 2e-7 * compiling())).to(storage).to(x.dtype)

    # With some weights, the samples of noise are as far from the reference as the faulty run is.
    for seed, dropped in itertools.product((3, 7, 23, 63, 64, 70, 187), (True, False)):
        torch.manual_seed(seed)
        result = check(Stateful(stored, net=mlp(), dropped=dropped), randn(64, 8))
        assert result.status is (Status.FAIL_ACCURACY if dropped else Status.PASS), seed
        assert ("emulate_precision_casts" in str(result.notes)) == dropped
    assert check(nudged, randn(300, 300)).status is Status.PASS


def test_a_doubtful_cast_does_not_pass_if_the_model_cannot_run_without_it():
    def stored(self, x):
        hidden = self.net(x)
        if compiling():
            return hidden + 1
        rounded = hidden.half().to(x.dtype)
        if rounded.equal(hidden):
            raise ValueError("nothing was rounded")
        return rounded + 1

    torch.manual_seed(187)
    result = check(Stateful(stored, net=mlp()), randn(64, 8))
    assert result.status is Status.INFRA_ERROR and "nothing was rounded" in result.reason


def test_inputs_that_are_views_of_one_another_stay_so():
    def decay_and_peek(history, recent):
        history.mul_(0.5)
        return recent[0]

    history = randn(5, 8)
    result = check(decay_and_peek, history, history[2:], backend="aot_eager")
    wrong_in_this_torch = torch.__version__.startswith("2.14.")
    assert result.status is Status.FAIL_ACCURACY or not wrong_in_this_torch
    assert result.status is not Status.FAIL_TO_RUN


@pytest.mark.parametrize(("moved", "status"), [(0, Status.PASS), (0.05, Status.FAIL_ACCURACY)])
def test_rounding_may_take_a_few_elements_across_a_cut_to_infinity(moved, status):
    def top_p(self, hidden):
        logits = self.head(hidden) * 3
        ranked, order = (logits.float() if compiling() else logits).sort(-1, descending=True)
        odds = ranked.softmax(-1)
        beyond = odds.cumsum(-1) - odds > 0.9 + moved * compiling()
        kept = ranked.masked_fill(beyond, -torch.inf).to(logits.dtype)
        return torch.empty_like(kept).scatter(-1, order, kept)

    torch.manual_seed(0)
    result = check(Stateful(top_p, head=nn.Linear(32, 500)), randn(8, 32), dtype="amp_bf16")
    assert result.status is status


@pytest.mark.parametrize("draw", [torch.randn_like, torch.rand_like, functional.dropout])
@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (0.01, Status.FAIL_ACCURACY)])
def test_random_numbers_go_by_position_and_not_by_layout(draw, fault, status):
    def noisy(images):
        laid_out = images.contiguous() if compiling() else images
        return images + draw(laid_out) * (1 + fault * compiling())

    assert check(noisy, randn(2, 6, 6, 4).permute(0, 3, 1, 2)).status is status


@pytest.mark.parametrize(("fault", "status"), [(0, Status.PASS), (0.01, Status.FAIL_ACCURACY)])
def test_a_weight_in_the_closure_of_a_scan_gets_its_gradient(fault, status):
    from torch._higher_order_ops.scan import scan

    def forward(self, sequence):
        decay = self.decay.sigmoid()
        decay = decay + (decay - decay.detach()) * fault * compiling()  # Only its gradient is off.

        def step(state, item):
            state = decay * state + item
            return state, state.clone()

        return scan(step, torch.zeros_like(sequence[0]), functional.dropout(sequence))[1]

    result = check(Stateful(forward, decay=nn.Parameter(randn(4))), randn(3, 4), mode="training")
    assert result.status is status


def test_an_error_of_our_own_is_not_the_models(monkeypatch):
    monkeypatch.setattr(recorder, "find_aliases", lambda *tensors: torch.ones(2).reshape(3))
    result = check(torch.sin, randn(3))
    assert result.status is Status.INFRA_ERROR
    assert result.reason.startswith("the check itself failed: RuntimeError: shape")
    assert "recorder.py" in result.detail

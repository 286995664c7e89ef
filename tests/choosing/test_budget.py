"""Which cells fit a budget."""

import pytest

from pytest_inductor_accuracy import catalog
from pytest_inductor_accuracy.choosing import shipped_ranking
from pytest_inductor_accuracy.choosing.choice_account import account_for
from pytest_inductor_accuracy.choosing.chooser import CellChooser, Wishes
from pytest_inductor_accuracy.choosing.past_runs import PastRuns, read_past_runs
from pytest_inductor_accuracy.core.cell import Cell
from pytest_inductor_accuracy.core.configuration import AXIS_DEFAULTS, Configuration, multiply
from pytest_inductor_accuracy.core.errors import InputError
from pytest_inductor_accuracy.core.plumbing.durations import parse_duration
from pytest_inductor_accuracy.footprints.compiler_sources import CompilerSources, Renumbering
from pytest_inductor_accuracy.results.baseline import read_baseline
from tests.choosing.made_up import PATH, cells_of, id_of, names, save_footprint
from tests.records import record, save
from tests.seeded import given, st

SOURCES = CompilerSources({PATH: "".join(f"line_{number}\n" for number in range(1, 201))})
# Each cell's lines and seconds.
CELLS = {
    "wide": (range(1, 101), 10),
    "twin": (range(1, 100), 10),
    "other": (range(101, 151), 10),
    "slow": (range(1, 161), 35),
    "tiny": (range(1, 3), 8),
}


@pytest.fixture
def past(tmp_path):
    folder = save(tmp_path / "night", *(record(name, suite="operators") for name in CELLS))
    for name, (lines, seconds) in CELLS.items():
        save_footprint(folder, id_of(name), SOURCES, [(PATH, n) for n in lines], seconds)
    return read_past_runs(read_baseline(folder))


def choose(past, budget, *more):
    return account_for(CellChooser(cells_of(*CELLS, *more), Wishes(past, budget=budget)))


def test_it_picks_by_coverage_gained_for_each_second_and_says_what_it_covers(past):
    choice = choose(past, 20)
    assert names(choice.chosen) == ["wide", "other"]
    assert "they cover 93% of the 160 lines" in choice.summary[1]
    assert choice.summary[2] == "left out for the budget: 3 of operators"
    assert choice.summary[3] == f"too long for this budget, even alone: {id_of('slow')}"
    assert sorted(names(choose(past, 1000).chosen)) == sorted(CELLS)


def test_a_budget_that_no_cell_fits_is_no_pass(past):
    assert choose(past, 7).problem.endswith("the shortest takes 8 s")


def test_a_cell_that_failed_lately_comes_first(past):
    past.failed_lately = {id_of("tiny")}
    assert names(choose(past, 20).chosen) == ["tiny", "wide"]


@pytest.mark.parametrize("has_footprints", [True, False])
def test_over_several_nights_every_cell_gets_its_turn_within_the_budget(past, has_footprints):
    past.footprints = past.footprints if has_footprints else {}
    past.seconds[id_of("new")] = 10
    ran = set()
    for _ in range(6):
        choice = choose(past, 36, "new")
        assert sum(past.seconds[cell] for cell in choice.chosen) <= 36
        ran.update(names(choice.chosen))
        past.waited = choice.left_out
    assert ran == {*CELLS, "new"}


def test_without_a_baseline_ten_minutes_try_every_configuration_and_the_best_models():
    configs = multiply(AXIS_DEFAULTS, Configuration(scale="small"))
    suites = ("huggingface", "timm", "torchbench")
    cells = [Cell(s, m, c) for s in suites for m in catalog.model_names(s) for c in configs]
    chooser = CellChooser(cells, Wishes(PastRuns(), budget=600))
    chosen = [chooser.cells[cell] for cell in chooser.chosen]
    assert 590 < sum(chooser.seconds[cell.id] for cell in chosen) <= 600
    assert {cell.config for cell in chosen} == set(configs)
    shares = shipped_ranking.shares_by_ranking(chosen, suites)
    assert min(shares["huggingface"], shares["timm"]) > 0.9


def test_the_shipped_ranking_names_only_listed_models():
    ranked = shipped_ranking._new_lines()
    assert {suite for suite, _ in ranked} >= {"huggingface", "timm", "operators"}
    assert all(model in ["*", *catalog.model_names(suite)] for suite, model in ranked)


@given(*[st.lists(st.integers(0, 40), unique=True)] * 3)
def test_a_line_stays_the_same_line_in_another_version(old, new, ran):
    def version(numbers, other):
        text = "".join(f"x = {number}\n" for number in numbers)
        return CompilerSources({"a.py": "a\n", other: "b\n" * 9, "m.py": text, "z.py": "z\n"})

    def lines(numbers, among):
        return [("z.py", 1), *(("m.py", among.index(n) + 1) for n in numbers if n in among)]

    before, after = version(old, "gone.py"), version(new, "new.py")
    moved = Renumbering(before, after)(before.set_of(lines(ran, old)))
    assert moved == after.set_of(lines([n for n in ran if n in old], new))


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("30m", 1800), ("1.5H", 5400), ("1h 30min", 5400)]
)
def test_a_budget_has_a_unit(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["30", "", "0m", "-5m", "m", "5ms", "infh", "10%", "1d"])
def test_any_other_budget_is_an_error(text):
    with pytest.raises(InputError, match="such as 90s"):
        parse_duration(text)

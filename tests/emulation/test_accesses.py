"""What the evaluator holds a kernel's accesses to: bounds, and freedom from races."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch._inductor.runtime import triton_helpers

from pytest_inductor_accuracy.emulation.evaluator import batch, contention, launch
from pytest_inductor_accuracy.emulation.evaluator.faults import FaultKind, ProgramFault, Unsupported
from tests.emulation import launching
from tests.emulation.launching import function_of, kernel_from, run, tl, triton

pytestmark = launching.needs_recent_triton


@pytest.fixture(params=[1, 16, launch.BATCH_LANES], ids=["alone", "in-pairs", "together"])
def any_batches(request, monkeypatch):
    monkeypatch.setattr(launch, "BATCH_LANES", request.param)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(count):
    return torch.zeros(count, dtype=torch.int32)


def kernel_of(lines):
    """The lines are parted by semicolons. Each program has eight lanes `i`, numbered on."""
    start = "p = tl.program_id(0)", "i = p * 8 + tl.arange(0, 8)"
    return kernel_from("a, b, n", *start, *lines.split("; "))


def run_lines(lines, a, b=None, n=0, programs=4):
    run(kernel_of(lines), programs, a, zeros(32) if b is None else b, n)


def fault_of(*arguments, **keywords):
    with pytest.raises(ProgramFault) as caught:
        run_lines(*arguments, **keywords)
    return caught.value.kind, caught.value.argument, caught.value.detail


# Bounds


@pytest.mark.parametrize(
    ("access", "kind"),
    [
        ("tl.store(b + i, tl.load({}))", FaultKind.STRAY_READ),
        ("tl.store({}, 1)", FaultKind.STRAY_WRITE),
        ("tl.atomic_add({}, 1)", FaultKind.STRAY_WRITE),
    ],
)
@pytest.mark.parametrize(
    ("pointers", "element"),
    [
        ("a + i + 1", 32),
        ("a + i - 1", -1),
        ("a + (i ^ 1) + 1", 32),
        ("a + (i ^ 1) + (i & 1) * -2", -2),
        ("tl.where(i < 31, a + i, a - 3)", -3),
        ("a + (i + (i // 31).to(tl.int64) * 2**50)", 2**50 + 31),
    ],
)
def test_a_stray_access_is_reported_and_not_made(access, kind, pointers, element):
    memory = np.zeros(48, np.int32)
    lines = access.format(pointers)
    fault = fault_of(lines, torch.from_numpy(memory[8:40]))
    assert fault == (kind, 0, f"element {element}, where there are 32")
    assert not memory[:8].any() and not memory[40:].any()


def test_a_pointer_that_has_gone_very_far_is_of_no_argument():
    lines = "tl.store(tl.where(i < 31, a + i, a + 2**50), 1)"
    assert fault_of(lines, zeros(32))[:2] == (FaultKind.STRAY_WRITE, None)


def test_a_pointer_cannot_stray_into_the_next_argument():
    a, b = map(torch.from_numpy, np.zeros((2, 32), np.int32))
    assert fault_of("tl.store(a + 32, 1)", a, b)[:2] == (FaultKind.STRAY_WRITE, 0)


def test_the_bounds_are_those_of_the_storage_and_not_of_the_view():
    whole = zeros(40)
    run_lines("tl.store(a + i - 4, i)", whole[12:14])
    assert whole[8:].tolist() == list(range(32))
    assert fault_of("tl.store(a + i, i)", whole[12:14])[2] == "element 43, where there are 40"


def test_elements_are_counted_in_the_type_of_the_access():
    lines = "tl.store(a.to(tl.pointer_type(tl.int64)) + i, 1)"
    assert fault_of(lines, zeros(63))[2] == "element 31, where there are 31"


@pytest.mark.parametrize(
    "lines",
    [
        "tl.store(a + i, tl.load(a + i, i < 13) + 1, i < 13)",
        "tl.store(a + i - 19, 1, i >= 19)",
        "tl.atomic_add(a + i // 2, 1, (i % 2 == 0) & (i < 26))",
        "if p < 2:;     tl.store(a + i, 1, i < 13)",
        "for j in range(p * 8, tl.minimum(p * 8 + 8, 13)):;     tl.store(a + j, 1)",
    ],
)
@pytest.mark.usefixtures("any_batches")
def test_a_lane_that_is_masked_off_is_no_access(lines):
    a = zeros(13)
    run_lines(lines, a)
    assert a.tolist() == [1] * 13


def test_an_empty_tensor_has_no_elements():
    b = zeros(32)
    run_lines("tl.store(b + i, tl.load(a + i, i < n, 5))", zeros(0), b)
    assert b.tolist() == [5] * 32
    assert fault_of("tl.store(b, tl.load(a))", zeros(0))[2] == "element 0, where there are 0"


def test_an_assertion_gives_its_message():
    lines = """tl.device_assert(i < n, 'index "i" is out of range')"""
    run_lines(lines, zeros(1), n=32)
    expected = (FaultKind.ASSERTION, None, 'index "i" is out of range')
    assert fault_of(lines, zeros(1), n=31) == expected


def test_a_fault_survives_pickling():
    fault = pickle.loads(pickle.dumps(ProgramFault(FaultKind.RACE, 2, "why")))
    assert (fault.kind, fault.argument, str(fault)) == (FaultKind.RACE, 2, "why")


def test_a_launch_leaves_torch_as_it_was():
    a, state = zeros(32), torch.get_rng_state()
    version = a._version
    run_lines("tl.store(a + i, tl.randint(1, i))", a)
    assert a._version == version and torch.equal(state, torch.get_rng_state())
    assert a.untyped_storage().resizable()


def test_a_launch_does_not_depend_on_torchs_settings():
    a, before = torch.zeros(32), torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        run_lines("tl.store(a + i, tl.exp2(tl.load(a + i) + i).to(tl.bfloat16))", a)
    finally:
        torch.set_default_dtype(before)
        torch.use_deterministic_algorithms(False)
    assert a.tolist() == [2.0**i for i in range(32)]


# Races

READ, WRITE = "tl.store(b + p, tl.load(a + 7))", "tl.store(a + 7, p + 1)"
ADD, CLEAR = "tl.atomic_add(a + 7, 1, sem='relaxed')", "tl.store(a + 7, 0)"
SCATTER = "tl.store(a + 7 + tl.load(b + 31), p + 1)"


def in_two_programs(first, second, one=0, other=3):
    return f"if p == {one}:;     {first}; if p == {other}:;     {second}"


@pytest.mark.parametrize(("one", "other"), [(0, 3), (3, 0), (1, 0)])
@pytest.mark.parametrize(
    ("first", "second"),
    [(READ, WRITE), (READ, ADD), (READ, SCATTER), (WRITE, WRITE), (WRITE, SCATTER), (CLEAR, ADD)],
)
@pytest.mark.usefixtures("any_batches")
def test_a_race_is_reported_whichever_program_runs_first(first, second, one, other):
    if first == READ:
        detail = f"program {one} reads element 7, which program {other} writes"
    else:
        detail = f"programs {min(one, other)} and {max(one, other)} both write element 7"
    fault = fault_of(in_two_programs(first, second, one, other), zeros(32))
    assert fault == (FaultKind.RACE, 0, detail)


@pytest.mark.parametrize(
    ("lines", "detail"),
    [
        ("tl.store(a, p)", "programs 0 and 1 both write element 0"),
        ("tl.store(a + i % 24, i)", "programs 0 and 3 both write element 0"),
        ("tl.store(a + i - p, i)", "programs 0 and 1 both write element 7"),
        (
            "tl.store(a + i, tl.load(a + 31 - i) + 1)",
            "program 2 reads element 15, which program 1 writes",
        ),
        (
            "tl.store(a + i, tl.load(a + 20) + 1)",
            "program 1 reads element 20, which program 2 writes",
        ),
        ("tl.store(a, tl.load(a) + 1)", "program 1 reads element 0, which program 0 writes"),
        (
            f"{in_two_programs(READ, 'pass')}; tl.store(a + 7, 5)",
            "program 0 reads element 7, which program 1 writes",
        ),
    ],
)
@pytest.mark.usefixtures("any_batches")
def test_a_race_within_one_instruction_is_reported(lines, detail):
    assert fault_of(lines, zeros(32)) == (FaultKind.RACE, 0, detail)


@pytest.mark.parametrize(
    "views",
    [
        lambda memory: (memory[:32], memory[1:]),
        lambda memory: (memory[:32], memory.view(torch.int16)),
        lambda memory: (memory.view(torch.int8), memory),
        lambda memory: (memory, torch.from_numpy(memory.numpy()[1:])),
    ],
    ids=["offset", "narrower", "wider", "another-storage"],
)
@pytest.mark.usefixtures("any_batches")
def test_a_race_through_two_arguments_that_alias(views):
    a, b = views(torch.arange(33, dtype=torch.int32))
    assert fault_of("tl.store(b + i, tl.load(a + i) + 100)", a, b)[0] == FaultKind.RACE


@pytest.mark.usefixtures("any_batches")
def test_neighbouring_bytes_in_other_dtypes_are_no_race():
    memory = zeros(40)
    run_lines("tl.store(a + p, p + 1); tl.store(b + i, i)", memory.view(torch.int8), memory[1:])
    assert memory[:33].tolist() == [0x04030201, *range(32)]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("tl.store(a + i, tl.load(a + i) + 1)", range(1, 33)),
        ("tl.store(a + i % 8, 9)", [9] * 8),
        ("tl.store(a, 9); tl.store(a + 1 + p, tl.load(a) + p)", [9, 9, 10, 11, 12]),
        ("tl.store(a + i, tl.load(a + i) + tl.load(a + 1) * (i > 1))", [0, 1, 3, 4, 5]),
        ("tl.store(a + p, tl.load(a + 31))", [31] * 4),
        ("tl.store(a + p + i * 0, i)", [7, 15, 23, 31]),
        ("tl.atomic_add(a, 1); tl.store(a + 1 + p, 0)", [4, 0, 0, 0, 0]),
        ("tl.store(a + 1 + p, tl.load(a + 9)); tl.atomic_max(a + 9, 2)", [0, 9, 9, 9, 9]),
    ],
    ids=[
        "in-place",
        "the-same-bits",
        "reading-back-the-same-bits",
        "reading-what-is-written-unchanged",
        "reading-another-part",
        "lanes-of-one-program",
        "an-atomic-beside-stores",
        "an-atomic-that-changes-nothing",
    ],
)
@pytest.mark.usefixtures("any_batches")
def test_what_the_order_cannot_change_is_no_race(lines, expected):
    a = torch.arange(32, dtype=torch.int32)
    run_lines(lines, a)
    assert a[: len(expected)].tolist() == list(expected)


@pytest.mark.parametrize(
    "lines",
    [
        "tl.store(a + tl.load(b + i), i)",
        "for j in range(p * 8, p * 8 + 8):;     tl.store(a + tl.load(b + j), j)",
        "x = a + tl.load(b + i); tl.store(x, i, i % 8 < 4); tl.store(x, i, i % 8 >= 4)",
    ],
)
@pytest.mark.usefixtures("any_batches")
def test_the_last_of_a_scatters_repeated_indices_wins(lines):
    a, places = zeros(8), [random.Random(i).randrange(8) for i in range(32)]
    run_lines(lines, a, integers(*places))
    last = {place: i for i, place in enumerate(places)}
    assert a.tolist() == [last.get(place, 0) for place in range(8)]


@pytest.mark.usefixtures("any_batches")
def test_memory_is_put_back_before_a_launch_is_run_again():
    a, b = torch.arange(32, dtype=torch.int32), zeros(32)
    run_lines("tl.atomic_add(b, 1); tl.store(a + i, tl.load(a + i) * 2 + tl.load(a))", a, b)
    assert a.tolist() == list(range(0, 64, 2)) and b[0] == 4


@triton.jit
def scripted(memory, script, seen, STEPS: tl.constexpr):
    """Each program reads its accesses from a mask, so that their addresses are not loaded."""
    p, i = tl.program_id(0), tl.arange(0, 4)
    for step in tl.static_range(STEPS):
        row = script + (p * STEPS + step) * 3
        tl.atomic_add(seen + i, tl.load(memory + i, i == tl.load(row)))
        tl.store(memory + i, tl.load(row + 2), i == tl.load(row + 1))


def outcome(script, order):
    """What each read finds, and what is left in memory, if programs take turns in this order."""
    memory, found = [0] * 4, {}
    pending = [[(s, k) for s in range(len(steps)) for k in (0, 1)] for steps in script]
    for p in order:
        step, is_store = pending[p].pop(0)
        source, target, value = script[p][step]
        if is_store and target < 4:
            memory[target] = value
        elif not is_store and source < 4:
            found[p, step] = memory[source]
    return memory, found


@pytest.mark.usefixtures("any_batches")
def test_a_launch_that_passes_has_the_same_outcome_in_every_order():
    generator, verdicts = random.Random(0), []
    turns = [[int(i in chosen) for i in range(8)] for chosen in itertools.combinations(range(8), 4)]
    for _ in range(150):
        script = [[[generator.randrange(n) for n in (6, 6, 2)] for _ in "12"] for _ in "12"]
        first, *others = (outcome(script, order) for order in turns)
        memory = zeros(4)
        try:
            run(scripted, 2, memory, integers(*script), zeros(4), STEPS=2)
        except ProgramFault:
            # A program that stores twice may hide a difference by chance.
            stores_twice = any(steps[0][1] == steps[1][1] < 4 for steps in script)
            assert stores_twice or any(each != first for each in others), script
            verdicts.append("race")
        else:
            assert all(each == first for each in others) and memory.tolist() == first[0], script
            verdicts.append("none")
    assert min(verdicts.count("race"), verdicts.count("none")) > 30


# Launches that are remembered


def test_a_launch_that_was_cleared_is_not_checked_again(monkeypatch):
    lines = "tl.store(a + i, tl.load(a + i) + 1 + n)"
    run_lines(lines, zeros(32))
    monkeypatch.delattr(contention.ContentionMonitor, "__init__")
    a = zeros(32)
    run_lines(lines, a)
    assert a.tolist() == [1] * 32


@pytest.mark.parametrize(
    ("lines", "change"),
    [
        ("tl.store(a + i - p * n, i)", {"n": 1}),
        ("tl.store(a + i % 32, i)", {"programs": 5}),
        ("tl.store(a, p * tl.load(b))", {"b": integers(1)}),
        ("tl.store(a, p, (p == 0) | (tl.load(b) > 0))", {"b": integers(1)}),
        ("if (p == 0) | (tl.load(b) > 0):;     tl.store(a, p)", {"b": integers(1)}),
        ("tl.store(a + i, tl.load(a + (i + tl.load(b)) % 32) + 1)", {"b": integers(1)}),
    ],
)
def test_a_launch_that_could_differ_is_checked_again(lines, change):
    run_lines(lines, zeros(32))
    assert fault_of(lines, zeros(32), **change)[0] == FaultKind.RACE


def test_a_launch_whose_arguments_now_alias_is_checked_again():
    lines, a = "tl.store(a + i, tl.load(b + 31 - i) + 1)", zeros(32)
    run_lines(lines, a)
    assert fault_of(lines, a, a)[0] == FaultKind.RACE


# Programs that wait for each other


@triton.jit
def sum_under_lock(x, total, lock, TAKE: tl.constexpr, GIVE: tl.constexpr):
    i = tl.arange(0, 8)
    part = tl.load(x + tl.program_id(0) * 8 + i)
    while tl.atomic_cas(lock, 0, 1, sem=TAKE) == 1:
        pass
    if tl.load(lock + 1) == 0:
        tl.atomic_xchg(lock + 1, 1, sem="relaxed")
    else:
        part += tl.load(total + i)
    tl.store(total + i, part)
    tl.atomic_xchg(lock, 0, sem=GIVE)


@pytest.mark.parametrize(("take", "give"), [("acq_rel", "acq_rel"), ("acquire", "release")])
def test_accesses_under_a_lock_are_no_race(take, give):
    x, total = torch.arange(40.0).view(5, 8), torch.full((8,), 99.0)
    run(sum_under_lock, 5, x, total, zeros(2), TAKE=take, GIVE=give)
    assert torch.equal(total, x.sum(0))


@pytest.mark.parametrize(("take", "give"), [("relaxed", "release"), ("acquire", "relaxed")])
def test_a_lock_of_relaxed_atomics_orders_nothing(take, give):
    with pytest.raises(ProgramFault) as caught:
        run(sum_under_lock, 5, torch.ones(5, 8), torch.ones(8), zeros(2), TAKE=take, GIVE=give)
    assert caught.value.kind == FaultKind.RACE


@pytest.mark.parametrize("counter", ["b", "b + tl.arange(0, 2)"])
@pytest.mark.usefixtures("any_batches")
def test_the_last_program_to_finish_may_read_what_the_others_wrote(counter):
    count = f"tl.max(tl.atomic_add({counter}, 1) + tl.zeros([2], tl.int32))"
    total = "tl.store(a + 4, tl.sum(tl.load(a + tl.arange(0, 4))))"
    a = zeros(5)
    run_lines(f"tl.store(a + p, p + 1); if {count} == 3:;     {total}", a)
    assert a.tolist() == [1, 2, 3, 4, 10]


@pytest.mark.parametrize(
    "lines",
    [
        "tl.store(a + p, 1); tl.atomic_add(b, 1); if p == 3:;     tl.store(a + 4, tl.load(a))",
        "x = tl.atomic_add(b, 1); tl.store(a + p, 1); if x == 3:;     tl.store(a, tl.load(a + 2))",
        "tl.store(a + p, 1); if tl.atomic_add(b + p, 1) + p == 3:;     tl.store(a, tl.load(a + 1))",
    ],
    ids=["its-result-is-ignored", "the-store-comes-after-it", "each-has-its-own"],
)
def test_an_atomic_does_not_order_just_any_access(lines):
    assert fault_of(lines, zeros(5))[0] == FaultKind.RACE


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def split_cumsum(x, scratch):
    p = tl.program_id(0)
    i = p * 8 + tl.arange(0, 8)
    part = tl.load(x + i)
    if part.dtype == tl.int64:
        before = triton_helpers.exclusive_scan_decoupled_lookback_64(scratch, tl.sum(part), p, add)
    else:
        before = triton_helpers.exclusive_scan_decoupled_lookback(
            scratch, tl.sum(part), p, add, tl.uint32, tl.uint64
        )
    tl.store(x + i, tl.cumsum(part, 0) + before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_inductors_split_scan(dtype):
    x = torch.arange(80).to(dtype)
    expected = x.cumsum(0)
    run(split_cumsum, 10, x, torch.zeros(30, dtype=torch.uint64))
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ("tl.atomic_add(a, 1); while tl.atomic_add(a, 0) < 4:;     pass", "later program"),
        ("while tl.load(a + p) == 0:;     tl.store(b, 1, p > 9)", "for ever"),
        (
            "while tl.load(a, volatile=True) == 0:;     n += 1; tl.store(b + p, n)",
            "after 50 rounds",
        ),
        ("for j in range(0, 4, n):;     tl.store(a + p, j)", "not positive"),
    ],
)
def test_a_loop_that_cannot_end_is_unsupported(lines, reason, monkeypatch):
    monkeypatch.setattr(batch, "MOST_ROUNDS", 50)
    with pytest.raises(Unsupported, match=reason):
        run_lines(lines, zeros(4))


# Which arguments are written


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("tl.device_assert(tl.load(a) == tl.load(b), '')", set()),
        ("tl.store(b + tl.load(a + i), 1)", {1}),
        ("tl.atomic_cas(a, tl.load(b), 1)", {0}),
        ("tl.store(tl.where(p > 0, a, b), 1)", {0, 1}),
        ("for j in range(n):;     tl.store(b, tl.load(a));     a += j;     b += j", {1}),
        ("for j in range(n):;     tl.store(b, 1);     a, b = b, a", {0, 1}),
        ("while tl.load(a) > 0:;     tl.store(b, 1);     a += 1;     b += 1", {1}),
        ("if p > n:;     tl.store(b, 1);     b = a; tl.store(b, 2)", {0, 1}),
        ("tl.store(tl.load(a).to(tl.int64).to(b.dtype), 1)", {0, 1}),
        ("tl.make_tensor_descriptor(b, [n], [1], [8]).store([p], tl.load(a + i))", {1}),
    ],
)
def test_written_arguments(lines, expected):
    assert (
        launch.written_arguments(function_of(kernel_of(lines), zeros(1), zeros(1), 0)) == expected
    )

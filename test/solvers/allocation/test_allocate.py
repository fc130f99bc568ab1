import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from allocation_support import (
    assert_solved,
    feasible_by_brute_force,
    feasible_by_sat,
    is_valid,
    max_load,
    perfect_packing,
    random_problem,
)

from layline.errors import LaylineError
from layline.solvers.allocation import (
    STRATEGIES,
    Buffer,
    Gap,
    Problem,
    allocate,
    find_violation,
    native,
    search,
    solve,
)

SEARCHES = ("auto", "telamalloc")


@pytest.fixture
def without_greedy(monkeypatch):
    monkeypatch.setattr(solve, "greedy_placements", lambda geometry: iter(()))


@pytest.mark.parametrize(
    ("oracle", "count", "seeds"),
    [(feasible_by_brute_force, 4, range(300)), (feasible_by_sat, 8, range(300, 400))],
)
def test_searches_agree_with_an_oracle(without_greedy, oracle, count, seeds):
    outcomes = Counter()
    for seed in seeds:
        problem = random_problem(seed, count)
        feasible = oracle(problem)
        for strategy in SEARCHES:
            result = allocate(problem, strategy, seed=seed)
            if feasible:
                assert_solved(problem, result)
                outcomes["solved"] += 1
            else:
                assert result.status == "infeasible", seed
                assert not oracle(problem.subset(result.conflict.buffers)), seed
                outcomes["searched" if "arrangement" in result.conflict.reason else "plain"] += 1
    assert min(outcomes[kind] for kind in ("solved", "searched", "plain")) >= 20


@pytest.mark.parametrize("strategy", SEARCHES)
def test_minimizing_finds_the_optimum(strategy):
    for seed in range(100):
        problem = replace(random_problem(seed, 5), capacity=None)
        result = allocate(problem, strategy, minimize=True)
        if result.status == "infeasible":
            assert not feasible_by_sat(replace(problem, capacity=40)), seed
            continue
        assert_solved(problem, result)
        assert result.lower_bound == result.peak
        assert not feasible_by_sat(replace(problem, capacity=result.peak - 1)), seed


def test_every_greedy_pass_keeps_every_rule():
    passes = 0
    for seed in range(150):
        problem = replace(random_problem(seed, 5 + seed % 25), capacity=None)
        for offsets in solve.greedy_placements(solve.Geometry(problem)):
            assert is_valid(problem, offsets.tolist()), seed
            passes += 1
    assert passes > 500


def test_find_violation_agrees_with_the_oracle():
    rng, verdicts = random.Random(0), Counter()
    for seed in range(400):
        problem = random_problem(seed, 5)
        offsets = list(allocate(problem, "greedy").offsets or [0] * 5)
        offsets[rng.randrange(5)] += rng.randint(-2, 2)
        valid = is_valid(problem, offsets)
        assert (find_violation(problem, offsets) is None) == valid, seed
        verdicts[valid] += 1
    assert min(verdicts[True], verdicts[False]) > 50


@pytest.mark.parametrize("seed", range(4))
def test_fills_a_memory_with_nothing_to_spare(seed):
    problem = perfect_packing(seed, 150)
    assert allocate(problem, "greedy").status == "timeout"
    for strategy in SEARCHES:
        assert_solved(problem, allocate(problem, strategy, steps=2_000_000))
    lowest = allocate(replace(problem, capacity=None), minimize=True)
    assert_solved(problem, lowest)
    assert lowest.peak == lowest.lower_bound == problem.capacity


def test_phases_that_one_buffer_joins_are_solved_in_turn():
    buffers = [Buffer(0, 10**6, 1)]
    for number in range(8):
        part = perfect_packing(number, 60).buffers
        buffers += [Buffer(b.lower + 2000 * number, b.upper + 2000 * number, b.size) for b in part]
    problem = Problem(buffers, 1025)
    assert_solved(problem, allocate(problem, steps=500_000))


@pytest.mark.parametrize("strategy", SEARCHES)
def test_compiled_and_interpreted_searches_take_the_same_steps(
    without_greedy, monkeypatch, strategy
):
    problems = [random_problem(seed, 12) for seed in range(40)] + [perfect_packing(0, 30)]
    answers = []
    for count in (0, 100):
        monkeypatch.setattr(search, "_INTERPRETED_COUNT", count)
        answers.append([replace(allocate(p, strategy, steps=500), seconds=0) for p in problems])
    assert answers[0] == answers[1]


def test_a_full_trail_grows(without_greedy, monkeypatch):
    problem = perfect_packing(0, 100)
    expected = allocate(problem).offsets
    original = search.initial_state

    def cramped(*arguments):
        state = original(*arguments)
        state.trail_limit[0] = 6
        return state._replace(trail=state.trail[:6])

    monkeypatch.setattr(search, "initial_state", cramped)
    assert allocate(problem).offsets == expected


def test_a_spent_budget_is_not_infeasibility():
    problem = perfect_packing(0, 150)
    for result in allocate(problem, steps=10), allocate(problem, time_limit=0):
        assert (result.status, result.conflict, result.offsets) == ("timeout", None, ())


def test_a_phase_too_large_to_search_keeps_its_greedy_answer(monkeypatch):
    monkeypatch.setattr(solve, "_TABLE_LIMIT", 10)
    problem = perfect_packing(0, 150)
    assert allocate(problem).status == "timeout"
    problem = replace(problem, capacity=None)
    assert_solved(problem, allocate(problem, minimize=True))


def test_an_overload_names_its_moment_and_buffers():
    problem = Problem([Buffer(0, 2, 4), Buffer(1, 9, 4), Buffer(5, 7, 5), Buffer(8, 9, 1)], 8)
    conflict = allocate(problem).conflict
    assert (conflict.moment, conflict.buffers) == (5, (1, 2))


def test_overlapping_pins_are_named():
    problem = Problem([Buffer(0, 9, 4), Buffer(0, 5, 4, offset=0), Buffer(3, 9, 4, offset=2)])
    conflict = allocate(problem).conflict
    assert (conflict.moment, conflict.buffers) == (3, (1, 2))


def test_alignment_padding_counts_without_a_search():
    problem = Problem([Buffer(0, 1, 33 + n, 64) for n in range(30)], 29 * 64 + 32)
    assert allocate(problem, steps=0).status == "infeasible"
    problem = replace(problem, capacity=29 * 64 + 33)
    assert_solved(problem, allocate(problem))


def test_a_buffer_can_lie_under_the_window_of_another():
    hollow = Buffer(0, 4, 8, gaps=(Gap(1, 3, (6, 8)),))
    problem = Problem([hollow, Buffer(1, 3, 6)], 8)
    assert allocate(problem).offsets == (0, 0)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_degenerate_and_huge_buffers(strategy):
    assert allocate(Problem([], 0), strategy).status == "solved"
    assert allocate(Problem([Buffer(0, 5, 0), Buffer(2, 2, 0)], 0), strategy).offsets == (0, 0)
    big = (1 << 40) + 1
    buffers = [Buffer(-5, 1 << 50, big), Buffer(0, 1, big), Buffer(3, 3, 2 * big), Buffer(0, 9, 0)]
    problem = Problem(buffers, 2 * big)
    assert_solved(problem, allocate(problem, strategy))
    assert allocate(replace(problem, capacity=2 * big - 1), strategy).status == "infeasible"


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem([Buffer(3, 2, 1)]), "before it starts"),
        (Problem([Buffer(0, 2, -1)]), "negative"),
        (Problem([Buffer(0, 2, 1, 0)]), "alignment is 0"),
        (Problem([Buffer(0, 2, 1 << 64)]), "limit"),
        (Problem([Buffer(0, 2, 1 << 59)] * 2), "add up"),
        (Problem([Buffer(0, 2, 1, gaps=(Gap(1, 3),))]), "leaves its lifetime"),
        (Problem([Buffer(0, 2, 1, gaps=(Gap(0, 1, (0, 2)),))]), "window"),
        (Problem([Buffer(0, 2, 1, bank=0)]), "no bank size"),
        (Problem([], -1), "capacity"),
        (Problem([], bank_size=0), "bank size"),
        (Problem([], reserved=[(4, 2)]), "reversed"),
        (Problem([Buffer(0, 2, 1)], separations=[(0, 1)]), "not a pair"),
        (Problem([Buffer(0, 2, 1)] * 2, bank_separations=[(0, 1)]), "bank size"),
    ],
)
def test_malformed_problems_are_refused(problem, message):
    with pytest.raises(LaylineError, match=message):
        allocate(problem)


def test_many_buffers_come_close_to_their_load():
    rng = random.Random(0)
    starts = [rng.randrange(300) for _ in range(3000)]
    buffers = [Buffer(t, t + rng.randint(1, 30), 64 * rng.randint(1, 50), 64) for t in starts]
    problem = Problem(buffers)
    result = allocate(problem, "greedy", minimize=True)
    assert find_violation(problem, result.offsets) is None
    assert result.lower_bound == max_load(buffers)
    assert result.peak < 1.1 * result.lower_bound


def modules_after(statement):
    script = f"""
import sys
from layline.solvers.allocation import *
buffers = [Buffer(n * 7 % 900, n * 7 % 900 + 1 + n % 31, 1 + n % 17) for n in range(1000)]
assert {statement}.status == "solved"
print(*sys.modules)"""
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_an_easy_problem_loads_no_compiler():
    assert not modules_after("allocate(Problem(buffers, 400))") & {"numba", "llvmlite"}


def test_cached_machine_code_needs_no_numba():
    native.load(search._search, search.State)
    modules = modules_after("allocate(Problem(buffers, 400), 'telamalloc')")
    assert "llvmlite" in modules
    assert "numba" not in modules

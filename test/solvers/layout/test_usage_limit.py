import pytest
from layout_support import brute_force, random_problem, total

from layline.errors import LaylineError
from layline.solvers.layout import InfeasibleError, ProblemBuilder, Row, solve, strategies


def knapsack(intervals, limit, usage=10):
    builder = ProblemBuilder()
    for i, interval in enumerate(intervals):
        rows = [Row([], 0, usage=usage), Row([], 5 + i, usage=1)]
        builder.operator(f"op{i}", [], [], rows, interval=interval)
    return builder.build(limit)


def test_intervals_are_half_open():
    assert solve(knapsack([(0, 2), (2, 4)], 11)).cost == 0
    assert solve(knapsack([(0, 3), (2, 4)], 11)).cost == 5
    assert solve(knapsack([(0, 3), (2, 2)], 10)).cost == 0


def test_usages_beyond_64_bits_are_exact():
    assert solve(knapsack([(0, 1)] * 12, 9 * 10**18 + 3, usage=10**18)).cost == 5 + 6 + 7
    assert solve(knapsack([(0, 1)] * 12, 9 * 10**18 + 2, usage=10**18)).cost == 5 + 6 + 7 + 8


def test_a_limit_that_is_too_low_names_who_is_alive():
    with pytest.raises(InfeasibleError, match="limit is 1, but time 2 needs 2 for op0, op2"):
        solve(knapsack([(0, 3), (5, 6), (2, 4)], 1))


def test_search_alone_finds_small_optima_and_true_bounds(monkeypatch):
    monkeypatch.setattr(strategies, "_MAX_CHAINS", 0)
    monkeypatch.setattr(strategies, "_STEPS", 3e7)
    feasible = found = 0
    for seed in range(30):
        problem = random_problem(seed, limit=0.4, impossible=0.25)
        if (best := brute_force(problem)) is None:
            with pytest.raises(LaylineError):
                solve(problem)
            continue
        solution = solve(problem)
        assert solution.lower_bound <= best <= solution.cost == total(problem, solution.rows)
        feasible, found = feasible + 1, found + (solution.cost == best)
    assert found >= feasible - 1 > 10


def test_a_large_problem_ends_within_its_limit_and_near_its_bound(monkeypatch):
    monkeypatch.setattr(strategies, "_STEPS", 5e8)
    problem = random_problem(0, 400, 4, 6, 2, window=5, top=100, impossible=0.02, limit=0.35)
    solution = solve(problem)
    assert total(problem, solution.rows) == solution.cost > solve(problem.with_limit(None)).cost
    assert solution.gap < 0.02
    with pytest.raises(LaylineError, match="too many states for dp"):
        solve(problem, "dp")

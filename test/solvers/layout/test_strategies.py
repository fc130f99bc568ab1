import os
import signal

import numba
import pytest
from layout_support import brute_force, random_problem, tangle, total
from pysat.solvers import Solver

from layline.errors import LaylineError
from layline.interrupts import handling_interrupt
from layline.solvers.layout import (
    STRATEGIES,
    InfeasibleError,
    ProblemBuilder,
    Row,
    contraction,
    dp,
    encoding,
    exact,
    solve,
    strategies,
)
from layline.solvers.layout.search import engine

EXACT, HEURISTIC = STRATEGIES[:3], STRATEGIES[3:]
SWAP = [[0, 10], [10, 0]]
FAMILIES = {
    "plain": {},
    "huge costs": {"top": 9 * 10**18},
    "usage limit": {"limit": 0.5},
    "many layouts": {"layouts": 12, "rows": 5, "operators": 4, "impossible": 0.05, "fan_in": 6},
    "ties": {"top": 1, "impossible": 0.3, "limit": 0.8},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("shortcuts", [True, False])
def test_strategies_agree_with_brute_force(family, shortcuts, monkeypatch):
    if not shortcuts:  # Sends small problems down the paths of large ones.
        monkeypatch.setattr(exact, "_FEW_VARIABLES", 0)
        monkeypatch.setattr(contraction, "_FEWEST", 1)
    for seed in range(20):
        problem = random_problem(seed + 100 * shortcuts, **FAMILIES[family])
        best = brute_force(problem)
        for strategy in STRATEGIES:
            if best is None:
                with pytest.raises(InfeasibleError):
                    solve(problem, strategy)
                continue
            solution = solve(problem, strategy)
            assert total(problem, solution.rows) == solution.cost
            assert solution.lower_bound == best <= solution.cost
            assert solution.optimal or strategy in HEURISTIC


@pytest.mark.parametrize("top", [100, 10**18])
@pytest.mark.parametrize("seed", range(4))
def test_exact_strategies_agree_on_long_graphs(seed, top):
    problem = random_problem(seed, 400, 4, 6, fan_in=2, window=5, top=top, impossible=0.02)
    solutions = [solve(problem, s) for s in (EXACT if top == 100 else EXACT[:2])]
    assert all(s.optimal and total(problem, s.rows) == s.cost for s in solutions)
    assert len({s.cost for s in solutions}) == 1


@pytest.mark.parametrize("seed", range(3))
def test_wide_parts_go_to_search_and_maxsat(seed, monkeypatch):
    problem = tangle(seed, 12, 36, top=3)
    best = solve(problem, "dp").cost
    monkeypatch.setattr(dp, "MAX_TABLE", 10)
    solution = solve(problem)
    assert solution.optimal and solution.cost == best
    with pytest.raises(LaylineError, match="too wide for dp"):
        solve(problem, "dp")


def test_unproved_answers_repeat_and_beat_the_heuristics(monkeypatch):
    monkeypatch.setattr(strategies, "_STEPS", 3e8)
    problem = tangle(0, 150, 600)
    first, second = solve(problem), solve(problem)
    assert 0 < first.lower_bound < first.cost == total(problem, first.rows)
    assert (first.rows, first.lower_bound) == (second.rows, second.lower_bound)
    assert all(first.cost < solve(problem, s, time_limit=0).cost for s in HEURISTIC)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_time_still_gives_an_answer_and_a_true_bound(strategy):
    problem = random_problem(1, 200, 4, 6, fan_in=2, window=5, top=100, impossible=0.1)
    solution = solve(problem, strategy, time_limit=0)
    assert solution.lower_bound <= solve(problem).cost <= solution.cost
    assert total(problem, solution.rows) == solution.cost


def test_ctrl_c_returns_the_best_answer_so_far(monkeypatch):
    shifted = exact.Ascent.shifted

    def interrupting(self):
        os.kill(os.getpid(), signal.SIGINT)
        return shifted(self)

    problem = tangle(0, 150, 600)
    monkeypatch.setattr(exact.Ascent, "shifted", interrupting)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        solution = solve(problem)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert solution.interrupted
    assert 0 < solution.lower_bound < solution.cost == total(problem, solution.rows)


def test_ctrl_c_does_not_wait_for_the_search_to_compile(monkeypatch):
    def compile_slowly(*_):
        signal.raise_signal(signal.SIGINT)
        numba.njit(lambda: 0)()
        pytest.fail("compiling went on")

    monkeypatch.setattr(engine, "pass_messages", compile_slowly)
    problem = tangle(0, 150, 600)
    with handling_interrupt(signal.default_int_handler, signal.getsignal(signal.SIGINT)):
        solution = solve(problem)
    assert solution.interrupted and solution.cost == total(problem, solution.rows)


def test_the_wait_for_a_feasible_answer_ends(monkeypatch):
    """Fourteen operators that need different layouts out of thirteen: hard to refute."""
    builder, layouts = ProblemBuilder(), range(13)
    different = [[None if a == b else 0 for a in layouts] for b in layouts]
    tensors = [builder.tensor(f"t{n}", different) for n in range(14)]
    for n in tensors:
        builder.operator(f"op{n}", tensors[:n], [n], [Row([a] * (n + 1), 0) for a in layouts])
    slices, solve_limited = [], Solver.solve_limited

    def counted(*arguments, **options):
        slices.append(None)
        return solve_limited(*arguments, **options)

    monkeypatch.setattr(Solver, "solve_limited", counted)
    monkeypatch.setattr(strategies, "_QUICK_STEPS", 2e8)
    with pytest.raises(LaylineError, match="one may still exist"):
        solve(builder.build(), "dp", time_limit=0)
    assert len(slices) <= 3


def test_a_conversion_is_paid_once_for_each_layout():
    builder = ProblemBuilder()
    x = builder.tensor("x", [[0, 5, 7], [1, 0, 1], [1, 1, 0]])
    builder.operator("source", [], [x], [Row([0], 0)])
    builder.operator("a", [x, x], [], [Row([1, 2], 0)])
    builder.operator("b", [x], [], [Row([1], 0)])
    assert solve(builder.build()).cost == 12


def test_each_heuristic_follows_its_own_rule():
    builder = ProblemBuilder()
    x, y = builder.tensor("x", SWAP), builder.tensor("y", SWAP)
    builder.operator("input", [], [x], [Row([0], 0), Row([1], 1)])
    builder.operator("relu", [x], [y], [Row([0, 0], 0), Row([1, 1], 1)])
    builder.operator("conv", [y], [], [Row([0], 50, rank=1), Row([1], 20)], anchor=True)
    costs = {s: solve(builder.build(), s).cost for s in STRATEGIES}
    assert costs == dict.fromkeys(STRATEGIES, 22) | {"local": 30, "greedy": 30}


def test_sums_beyond_64_bits_are_exact():
    builder = ProblemBuilder()
    for i in range(30):
        builder.operator(f"op{i}", [], [], [Row([], 10**18 + 2), Row([], 10**18 + 1)])
    solution = solve(builder.build())
    assert solution.cost == solution.lower_bound == 30 * (10**18 + 1)


def test_conflicts_are_minimal():
    checked = 0
    for seed in range(40):
        problem = random_problem(seed, impossible=0.7)
        if brute_force(problem) is None:
            with pytest.raises(InfeasibleError) as raised:
                solve(problem)
            among = set(raised.value.operators)
            assert all(problem.operators[op].name in str(raised.value) for op in among)
            assert brute_force(problem, among) is None
            assert all(brute_force(problem, among - {op}) is not None for op in among)
            checked += 1
    assert checked > 5


def test_an_operator_without_rows_is_named():
    builder = ProblemBuilder()
    builder.operator("conv", [], [], [])
    with pytest.raises(InfeasibleError, match="no layout is possible for conv"):
        solve(builder.build())


def test_long_tables_are_not_multiplied(monkeypatch):
    builder = ProblemBuilder()
    x = builder.tensor("x", SWAP)
    builder.operator("a", [], [x], [Row([r % 2], 5 + r) for r in range(2000)])
    builder.operator("b", [x], [], [Row([r % 2], 2000 - r) for r in range(2000)])
    monkeypatch.setattr(encoding, "MAX_CELLS", 10_000)
    assert solve(builder.build()).cost == 7
    monkeypatch.setattr(encoding, "MAX_CELLS", 1000)
    with pytest.raises(LaylineError, match="too large"):
        solve(builder.build())


def test_empty_problems_and_unknown_strategies():
    assert solve(ProblemBuilder().build()).rows == []
    with pytest.raises(LaylineError, match="unknown layout strategy 'best'"):
        solve(ProblemBuilder().build(), "best")


@pytest.mark.parametrize("row", [Row([2], 0), Row([0], -1), Row([0], 0.5), Row([0, 0], 0)])
def test_the_builder_refuses_bad_rows(row):
    builder = ProblemBuilder()
    with pytest.raises(ValueError):
        builder.operator("a", [], [builder.tensor("x", SWAP)], [row])

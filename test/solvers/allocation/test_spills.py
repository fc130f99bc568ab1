import itertools
import math
import random
from dataclasses import replace

import pytest
from allocation_support import feasible_by_brute_force, is_valid, perfect_packing, random_problem

from layline.errors import LaylineError
from layline.solvers.allocation import Buffer, Problem, choose_spills


def assert_rest_is_placed(problem, spilled, result):
    kept = [i for i in range(len(problem.buffers)) if i not in spilled]
    assert result.status == "solved"
    assert is_valid(problem.subset(kept), [result.offsets[i] for i in kept])


def test_spills_are_the_cheapest_on_small_problems():
    for seed in range(60):
        problem, rng = random_problem(seed, 5), random.Random(seed)
        problem = replace(problem, capacity=problem.capacity * 2 // 3)
        costs = [rng.randint(1, 9) for _ in problem.buffers]
        spilled, result = choose_spills(problem, costs)
        assert_rest_is_placed(problem, spilled, result)
        most_kept = max(
            sum(costs[i] for i in kept)
            for count in range(6)
            for kept in itertools.combinations(range(5), count)
            if feasible_by_brute_force(problem.subset(kept))
        )
        assert sum(costs[i] for i in spilled) == sum(costs) - most_kept, seed


def test_nothing_is_spilled_when_everything_fits():
    assert choose_spills(Problem([Buffer(0, 2, 4), Buffer(2, 4, 4)], 4), [0, 0])[0] == ()
    assert choose_spills(Problem([], 4), [])[0] == ()


def test_buffers_of_infinite_cost_stay():
    problem = Problem([Buffer(0, 2, 4)] * 3, 4)
    assert choose_spills(problem, [5, math.inf, 7])[0] == (0, 2)
    _, result = choose_spills(problem, [math.inf, math.inf, 1])
    assert (result.status, result.conflict.buffers) == ("infeasible", (0, 1))


def test_a_large_problem_spills_little_more_than_it_must():
    problem = replace(perfect_packing(1, 150), capacity=900)
    areas = [(b.upper - b.lower) * b.size for b in problem.buffers]
    spilled, result = choose_spills(problem, areas)
    assert_rest_is_placed(problem, spilled, result)
    assert sum(areas[i] for i in spilled) < 1.5 * (1024 - 900) * 1024


@pytest.mark.parametrize("costs", [[], [-1], [math.nan]])
def test_bad_costs_are_refused(costs):
    with pytest.raises(LaylineError, match="one cost for each buffer"):
        choose_spills(Problem([Buffer(0, 1, 1)], 1), costs)

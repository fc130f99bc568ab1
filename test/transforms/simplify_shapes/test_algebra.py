"""The symbolic algebra against plain integer arithmetic."""

import itertools
import operator
import random

import pytest

from layline.transforms.simplify_shapes.algebra import LARGEST, Algebra
from layline.transforms.simplify_shapes.polynomials import (
    as_atom,
    exact_quotient,
    substitute,
)

COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "sge": operator.ge, "sgt": operator.gt}
FUNCTIONS = {
    "minsi": min,
    "maxsi": max,
    "floordivsi": operator.floordiv,
    "divsi": lambda a, b: int(a / b),
}
POINTS = list(itertools.product([0, 1, 2, 3, 4, 7, 8], repeat=2))


def holds(truth, leaves):
    if isinstance(truth, bool):
        return truth
    return COMPARISONS[truth.predicate](value_of(truth.left, leaves), value_of(truth.right, leaves))


def value_of(size, leaves):
    def atom_value(atom):
        if atom in leaves:
            return leaves[atom]
        left, right = (value_of(operand, leaves) for operand in atom.operands)
        if atom.kind == "select":
            return left if holds(atom.condition, leaves) else right
        return FUNCTIONS[atom.kind](left, right)

    return substitute(size, atom_value)


def random_step(rng, algebra, pool):
    """A new size, and its true value at every point."""
    (a, xs), (b, ys) = ((algebra.resolve(s), v) for s, v in rng.choices(pool, k=2))
    steps = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    steps += [(algebra.minimum, min), (algebra.maximum, max)]
    if all(ys):
        steps += [
            (algebra.floor_quotient, operator.floordiv),
            (algebra.quotient, FUNCTIONS["divsi"]),
        ]
    name, (c, zs) = rng.choice(list(COMPARISONS)), rng.choice(pool)
    if rng.random() < 0.2:
        chosen = algebra.select(algebra.compare(name, a, b), algebra.resolve(c), b)
        return chosen, [
            z if COMPARISONS[name](x, y) else y for x, y, z in zip(xs, ys, zs, strict=True)
        ]
    symbolic, concrete = rng.choice(steps)
    return symbolic(a, b), list(map(concrete, xs, ys, strict=True))


@pytest.mark.parametrize("seed", range(60))
def test_sizes_and_proofs_hold_at_every_point_that_passes_the_checks(seed):
    rng, algebra = random.Random(seed), Algebra()
    dims = [algebra.dimension(None, axis, 0) for axis in range(2)]
    leaves = [dict(zip(map(as_atom, dims), point, strict=True)) for point in POINTS]
    pool = [(dim, [point[axis] for point in POINTS]) for axis, dim in enumerate(dims)] * 2
    pool += [(n, [n] * len(POINTS)) for n in (-2, 1, 2, 4)]
    passing = list(range(len(POINTS)))
    for _ in range(10):
        pool.append(random_step(rng, algebra, pool))
        (a, xs), (b, ys), name = pool[-1], rng.choice(pool), rng.choice(list(COMPARISONS))
        truth = algebra.compare(name, algebra.resolve(a), algebra.resolve(b))
        expected = [COMPARISONS[name](xs[n], ys[n]) for n in passing]
        assert [holds(truth, leaves[n]) for n in passing] == expected
        if not isinstance(truth, bool) and any(expected) and rng.random() < 0.4:
            algebra.assume(truth)
            passing = list(itertools.compress(passing, expected))
    for size, values in pool:
        resolved = algebra.resolve(size)
        assert [value_of(resolved, leaves[n]) for n in passing] == [values[n] for n in passing]


def test_division_is_exact_where_the_sizes_factor():
    algebra = Algebra()
    n, m = (algebra.dimension(None, axis, 0) for axis in range(2))
    assert exact_quotient((n + 1) * (m + 2) * 6, (m + 2) * 3) == n * 2 + 2
    assert exact_quotient(n * m + 1, n) is None


def test_a_strided_window_is_proved_in_bounds():
    algebra = Algebra()
    height = algebra.dimension(None, 0, 0)
    outputs = algebra.floor_quotient(height - 3, 2) + 1
    assert algebra.compare("sgt", height, (outputs - 1) * 2 + 2) is True


def test_divisibility_is_learned():
    algebra = Algebra()
    n = algebra.dimension(None, 0, 0)
    quarter = algebra.quotient(n, 4)
    algebra.assume(algebra.compare("eq", n, quarter * 4))
    assert algebra.quotient(algebra.resolve(n), 2) == quarter * 2


def test_values_that_are_not_sizes_may_overflow():
    algebra = Algebra()
    x = algebra.unknown(None, 0)
    assert algebra.compare("sgt", algebra.wrapped(x + 1), x) is not True
    assert algebra.wrapped(LARGEST + 1) == -LARGEST - 1

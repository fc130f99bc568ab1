"""Random allocation problems, and oracles that share no code with the solver."""

import itertools
import random

from pysat.solvers import Solver

from layline.solvers.allocation import Buffer, Gap, Problem


def bytes_at(buffer, offset, time):
    """The addresses that a buffer occupies at one moment."""
    if not buffer.lower <= time < buffer.upper:
        return range(0)
    for gap in buffer.gaps:
        if gap.lower <= time < gap.upper:
            return range(offset + gap.window[0], offset + gap.window[1]) if gap.window else range(0)
    return range(offset, offset + buffer.size)


def meet(one, other):
    return max(one.start, other.start) < min(one.stop, other.stop)


def banks(problem, buffer, offset):
    last = (offset + buffer.size - 1) // problem.bank_size
    return range(offset // problem.bank_size, last + 1) if buffer.size else range(0)


def allowed(problem, buffer, offset):
    extent = range(offset, offset + buffer.size)
    return (
        offset >= 0
        and (problem.capacity is None or extent.stop <= problem.capacity)
        and offset % buffer.alignment == 0
        and buffer.offset in (None, offset)
        and not any(meet(extent, range(*reserved)) for reserved in problem.reserved)
        and (buffer.bank is None or offset // problem.bank_size == buffer.bank)
        and (buffer.size > (problem.bank_size or -1) or len(banks(problem, buffer, offset)) <= 1)
    )


def compatible(problem, i, at_i, j, at_j):
    a, b = problem.buffers[i], problem.buffers[j]
    pair = {(i, j), (j, i)}
    if pair & set(problem.bank_separations) and meet(
        banks(problem, a, at_i), banks(problem, b, at_j)
    ):
        return False
    if not meet(range(at_i, at_i + a.size), range(at_j, at_j + b.size)):
        return True
    changes = [a.lower, b.lower, *(time for gap in a.gaps + b.gaps for time in gap[:2])]
    return not pair & set(problem.separations) and not any(
        meet(bytes_at(a, at_i, time), bytes_at(b, at_j, time)) for time in changes
    )


def is_valid(problem, offsets):
    return all(
        allowed(problem, *placed) for placed in zip(problem.buffers, offsets, strict=True)
    ) and all(
        compatible(problem, *one, *other)
        for one, other in itertools.combinations(enumerate(offsets), 2)
    )


def assert_solved(problem, result):
    assert result.status == "solved"
    assert is_valid(problem, result.offsets)
    tops = [at + buffer.size for at, buffer in zip(result.offsets, problem.buffers, strict=True)]
    assert result.lower_bound <= result.peak == max(tops, default=0)


def domains(problem):
    offsets = range(problem.capacity + 1)
    return [[at for at in offsets if allowed(problem, b, at)] for b in problem.buffers]


def feasible_by_brute_force(problem):
    options = domains(problem)

    def extend(offsets):
        i = len(offsets)
        return i == len(options) or any(
            all(compatible(problem, i, at, *placed) for placed in enumerate(offsets))
            and extend([*offsets, at])
            for at in options[i]
        )

    return all(options) and extend([])


def feasible_by_sat(problem):
    options = domains(problem)
    if not all(options):
        return False
    numbers = itertools.count(1)
    choices = [{at: next(numbers) for at in offsets} for offsets in options]
    with Solver(bootstrap_with=[list(choice.values()) for choice in choices]) as solver:
        for i, j in itertools.combinations(range(len(choices)), 2):
            for at_i, at_j in itertools.product(choices[i], choices[j]):
                if not compatible(problem, i, at_i, j, at_j):
                    solver.add_clause([-choices[i][at_i], -choices[j][at_j]])
        return solver.solve()


def max_load(buffers):
    times = {time for b in buffers for time in (b.lower, *(t for gap in b.gaps for t in gap[:2]))}
    return max((sum(len(bytes_at(b, 0, time)) for b in buffers) for time in times), default=0)


def random_problem(seed, count):
    """A tight problem with a random choice among the kinds of constraint."""
    rng = random.Random(seed)
    aligned, pinned, gapped, reserving, banked, separated = (rng.random() < 0.35 for _ in range(6))
    scale, grid = rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 1, 2, 3]) if aligned else 1
    buffers = []
    for _ in range(count):
        lower, size = rng.randrange(count), rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 5])
        upper = lower + rng.choice([0, 1, 1, 2, 2, 2, 3, 3, 4, 6])
        alignment = grid * rng.choice([1, 1, 2, 3] if aligned and grid < 3 else [1])
        gaps = ()
        if gapped and rng.random() < 0.6:
            times = sorted(rng.randint(lower, upper) for _ in range(2))
            window = sorted(scale * rng.randint(0, size) for _ in range(2))
            gaps = (Gap(*times, tuple(window) if rng.random() < 0.7 else None),)
        offset = alignment * rng.randrange(5) if pinned and rng.random() < 0.2 else None
        bank = rng.randrange(2) if banked and rng.random() < 0.15 else None
        buffers.append(Buffer(lower, upper, size * scale, alignment, offset, gaps, bank))
        if rng.random() < 0.2:
            buffers[-1] = rng.choice(buffers)._replace(offset=None)

    def pairs(wanted):
        return [tuple(rng.sample(range(count), 2)) for _ in range(rng.randint(1, 3) * wanted)]

    starts = [rng.randrange(10) for _ in range(rng.randint(1, 2) * reserving)]
    return Problem(
        buffers,
        max_load(buffers) + rng.randint(0, 2 + 2 * (aligned + reserving + banked)),
        [(start, start + rng.randint(0, 2)) for start in starts],
        scale * rng.randint(3, 6) if banked else None,
        pairs(separated),
        pairs(banked and rng.random() < 0.5),
    )


def perfect_packing(seed, count, capacity=1024):
    """Buffers made by cutting up a full memory, so that they fit with nothing to spare."""
    rng = random.Random(seed)
    pieces = [(0, 1024, capacity)]
    while len(pieces) < count:
        areas = [((upper - lower) * size) ** 0.5 for lower, upper, size in pieces]
        [index] = rng.choices(range(len(pieces)), areas)
        lower, upper, size = pieces[index]
        if rng.random() < 0.6 and upper - lower > 1:
            cut = rng.randrange(lower + 1, upper)
            pieces[index : index + 1] = (lower, cut, size), (cut, upper, size)
        elif size > 1:
            cut = rng.randrange(1, size)
            pieces[index : index + 1] = (lower, upper, cut), (lower, upper, size - cut)
    rng.shuffle(pieces)
    return Problem([Buffer(*piece) for piece in pieces], capacity)

"""Fresh layout problems made from the graphs of existing ones."""

import random

from layline.solvers.layout import Problem, Tensor


def reseeded(problem: Problem, seed: int) -> Problem:
    """The same graph and the same impossible entries, with new costs of the same magnitudes."""
    rng = random.Random(seed)
    operators = []
    for op in problem.operators:
        low, high = (100, 1000) if max(op.costs) > 100 else (0, 100)
        operators.append(op._replace(costs=[rng.randint(low, high) for _ in op.costs]))
    matrices = [
        [[cost and rng.randint(20, 300) for cost in row] for row in matrix]
        for matrix in problem.matrices
    ]
    return Problem(problem.domains, operators, problem.tensors, matrices)


def entangled(problem: Problem, copies: int, seed: int) -> Problem:
    """Copies of a model that no single operator or tensor separates.

    The three most used tensors of the first copy, such as a mask and rotary tables, serve every
    copy. Each copy also reads four tensors of the one before in place of its own.
    """
    rng = random.Random(seed)
    stride = len(problem.domains)
    by_uses = sorted(range(len(problem.tensors)), key=lambda t: -len(problem.tensors[t].uses))
    hubs = by_uses[:3]
    shared = [t for t in by_uses[3:] if len(problem.tensors[t].uses) > 1]
    operators, tensors = [], []
    for copy in range(copies):
        shift = copy * stride
        operators += [
            op._replace(variables=[v + shift for v in op.variables]) for op in problem.operators
        ]
        own = [
            Tensor(t.name, t.source + shift, [v + shift for v in t.uses], t.matrix)
            for t in problem.tensors
        ]
        if copy:
            for t in hubs:
                tensors[t] = tensors[t]._replace(uses=[*tensors[t].uses, *own[t].uses])
                own[t] = own[t]._replace(uses=[])
            for t in rng.sample(shared, 4):
                before = tensors[t - len(own)]
                tensors[t - len(own)] = before._replace(uses=[*before.uses, own[t].uses[-1]])
                own[t] = own[t]._replace(uses=own[t].uses[:-1])
        tensors += own
    whole = Problem(list(problem.domains) * copies, operators, tensors, problem.matrices)
    return reseeded(whole, seed)

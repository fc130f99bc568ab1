"""Random layout problems, and their optima by brute force."""

import random
from itertools import product

from layline.solvers.layout import ProblemBuilder, Row


def random_problem(
    seed, operators=6, layouts=3, rows=3, fan_in=3, window=None, top=20, impossible=0.15, limit=None
):
    """`limit` is a share of the way from the least usage of all operators to the most."""
    rng = random.Random(seed)
    builder, tensors, sizes, least, most = ProblemBuilder(), [], [], 0, 0

    def cost():
        return rng.choice([rng.randint(0, top), rng.randint(0, min(top, 20))])

    for index in range(operators):
        recent = tensors[-(window or len(tensors)) :]
        inputs = [rng.choice(recent) for _ in range(rng.randint(1, fan_in) if tensors else 0)]
        outputs = []
        for _ in range(rng.choice([1, 1, 1, 2])):
            size = rng.randint(max(1, layouts - 2), layouts)
            matrix = [
                [
                    0 if a == b else None if rng.random() < impossible else cost()
                    for b in range(size)
                ]
                for a in range(size)
            ]
            outputs.append(builder.tensor(f"t{len(sizes)}", matrix))
            sizes.append(size)
        table = [
            Row(
                [rng.randrange(sizes[t]) for t in inputs + outputs],
                cost(),
                rank=rng.randrange(2),
                usage=0 if limit is None else rng.randrange(10),
            )
            for _ in range(rng.randint(max(1, rows - 2), rows))
        ]
        least, most = least + min(r.usage for r in table), most + max(r.usage for r in table)
        start = rng.randrange(4)
        interval = (0, 0) if limit is None else (start, start + rng.randrange(6))
        anchor = seed % 2 == 0 and rng.random() < 0.3
        builder.operator(f"op{index}", inputs, outputs, table, anchor=anchor, interval=interval)
        tensors += outputs
    return builder.build(None if limit is None else int(0.7 * (least + limit * (most - least))))


def total(problem, rows, among=None):
    """The cost by the definition, or None. `among` leaves out the other operators."""
    chosen = [
        (op, row)
        for index, (op, row) in enumerate(zip(problem.operators, rows, strict=True))
        if among is None or index in among
    ]
    layout = {
        v: c[row] for op, row in chosen for v, c in zip(op.variables, op.columns, strict=True)
    }
    costs = [op.costs[row] for op, row in chosen]
    for tensor in problem.tensors:
        if tensor.source in layout:
            prices = problem.matrices[tensor.matrix][layout[tensor.source]]
            costs += [prices[b] for b in {layout[use] for use in tensor.uses if use in layout}]
    if problem.usage_limit is not None:
        for time in {op.interval[0] for op in problem.operators}:
            live = [op.usages[row] for op, row in chosen if op.interval[0] <= time < op.interval[1]]
            if sum(live) > problem.usage_limit:
                return None
    return None if None in costs else sum(costs)


def brute_force(problem, among=None):
    choices = product(*(range(len(op.costs)) for op in problem.operators))
    costs = (total(problem, rows, among) for rows in choices)
    return min((cost for cost in costs if cost is not None), default=None)


def tangle(seed, operators, edges, layouts=3, top=100):
    """A random graph with random costs on its edges, whose bounds are far from tight."""
    rng = random.Random(seed)
    builder = ProblemBuilder()
    inputs, outputs = [[] for _ in range(operators)], [[] for _ in range(operators)]
    for edge in range(edges):
        matrix = [[rng.randint(0, top) for _ in range(layouts)] for _ in range(layouts)]
        a, b = sorted(rng.sample(range(operators), 2))
        outputs[a].append(builder.tensor(f"t{edge}", matrix))
        inputs[b].append(outputs[a][-1])
    for op, (ins, outs) in enumerate(zip(inputs, outputs, strict=True)):
        rows = [Row([layout] * len(ins + outs), 0) for layout in range(layouts)]
        builder.operator(f"op{op}", ins, outs, rows)
    return builder.build()

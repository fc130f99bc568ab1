"""Softmax, norms and attention: as Layline's ops, spelled out, and with one detail changed.

A near miss computes something else, so a pass that takes it for the pattern gives wrong numbers.
"""

from math import inf, prod

from fuzzing.arithmetic import as_float, side_operand
from fuzzing.builder import affine_map, listed, typed


def _row(b, x):
    return b.some(x.indices, 0.2) or [b.pick(x.indices[-1], b.pick(*x.indices))]


def _miss(b, *details):
    return b.pick(*details) if b.chance(0.35) else None


def _spelled_softmax(b, x, over):
    miss = _miss(b, "max's axis", "sum's axis", "start", "shift", "numerator", "log", "reused")
    largest = b.fold("maximumf", x, _row(b, x) if miss == "max's axis" else over, -inf)
    if miss == "shift":
        largest = b.apply("add", largest, side_operand(b, x))
    shifted = b.apply("sub", x, largest)
    weights = b.apply("math.exp", shifted)
    total = b.fold("add", weights, _row(b, x) if miss == "sum's axis" else over, miss == "start")
    if miss == "log":
        return b.apply("sub", shifted, b.apply("math.log", total))
    if miss == "numerator":
        weights = b.apply("math.exp", b.apply("mul", shifted, 2))
    if miss == "reused":
        b.values.append(b.pick(weights, total, largest))
    if b.chance(0.2):
        return b.apply("mul", weights, b.apply("divf", 1, total))
    return b.apply("divf", weights, total)


def _softmax(b, x, over):
    axes = sorted(map(x.indices.index, over))
    if b.chance(0.6):
        return _spelled_softmax(b, x, over)
    if len(axes) == 1 and b.chance(0.5):
        init = b.empty(b.dims(x), x.element)
        text = f"dimension({axes[0]}) ins({typed([x])}) outs({typed([init])})"
        return b.like(x, f"linalg.softmax {text} -> RESULT")
    if b.upstream:
        return _spelled_softmax(b, x, over)
    return b.like(x, f"nn.softmax {x.name} axes {axes} : RESULT -> RESULT")


def softmax(b, x):
    if not x.rank:
        return None
    x = as_float(b, x).at()
    return _softmax(b, x, _row(b, x))


def norm(b, x):
    if not x.rank or not x.size:
        return None
    x = as_float(b, x).at()
    over, centres, epsilon = _row(b, x), b.chance(0.6), b.pick(0.01, 0.25)
    if not b.upstream and b.chance(0.3):
        name = "layer_norm" if centres else "rms_norm"
        return b.like(x, f"nn.{name} {x.name} axes {over} epsilon {epsilon} : RESULT -> RESULT")
    miss = _miss(b, "count", "axis", "epsilon", "uncentred", "start", "reused")
    element, x = x.element, b.cast(x, "f32") if x.element == "f16" or b.chance(0.3) else x

    def mean(y, over=over, error=0, start=0):
        sizes = dict(zip(y.indices, y.shape, strict=True))
        count, total = prod(sizes[loop] for loop in over) + error, b.fold("add", y, over, start)
        return b.apply("divf", total, count) if b.chance(0.7) else b.apply("mul", total, 1 / count)

    centred = b.apply("sub", x, mean(x, _row(b, x) if miss == "axis" else over)) if centres else x
    squares = b.apply("mul", centred, centred)
    spread = mean(squares, error=3 * (miss == "count"), start=4 * (miss == "start"))
    if miss == "reused":
        b.values.append(b.pick(spread, centred))
    top = x if miss == "uncentred" else centred
    if miss == "epsilon":
        y = b.apply("divf", top, b.apply("add", b.apply("math.sqrt", spread), epsilon))
    elif b.chance(0.5):
        y = b.apply("divf", top, b.apply("math.sqrt", b.apply("add", spread, epsilon)))
    else:
        y = b.apply("mul", top, b.apply("math.rsqrt", b.apply("add", spread, epsilon)))
    for name in b.some(["mul", "add"], 0.4):
        y = b.apply(name, y, side_operand(b, y, share=0.4))
    return b.cast(y, element)


def _masked(b, scores, key):
    """Causal, banded, by a table, biased, capped, or left alone."""
    query, hidden = b.pick(*scores.indices), b.pick(-inf, -inf, -1e4)

    def causal(s):
        i, j = b.position(query), b.position(key)
        seen = b.compare(b.pick("sle", "ule"), j, b.op("addi", i, b.pick(0, 0, 3)))
        if b.chance(0.3):
            seen = b.op(
                "ori",
                b.op("andi", seen, b.compare("sgt", b.op("addi", j, 4), i)),
                b.compare("eq", j, 0),
            )
        return b.select(seen, s, hidden)

    def by_table():
        sizes = dict(zip(scores.indices, scores.shape, strict=True))
        loops = [*b.some([loop for loop in scores.indices if loop != key], 0.4), key]
        table = b.numbers.random([sizes[loop] for loop in loops]) < 0.7
        table[..., -1:] = True
        mask = b.given(table, "i1").at(loops)
        return b.map(lambda s, seen: b.select(seen, s, hidden), scores, mask)

    return b.pick(
        lambda: scores,
        lambda: b.map(causal, scores),
        by_table,
        lambda: b.apply("add", scores, side_operand(b, scores, share=0.6)),
        lambda: b.apply("mul", b.apply("math.tanh", scores), 3),
    )()


def attention(b, x):
    """`x` holds the queries. Dimensions that keys lack are rows, or heads that share keys."""
    if not x.rank or x.rank > 4:
        return None
    x = as_float(b, x).at()
    depth, key, column = x.indices[-1], x.rank, x.rank + 1
    batch, sizes = b.some(x.indices[:-1], 0.4), dict(enumerate(x.shape))
    rows, members = prod(x.shape[:-1]), prod(sizes[loop] for loop in batch)
    sizes[key] = b.new_size(max(rows, members * sizes[depth]) // 3)
    sizes[column] = b.pick(sizes[depth], b.new_size(max(rows, members * sizes[key] // 3)))

    def operand(loops, scale=1):
        loops = b.shuffled(loops, 0.3)
        return b.partner([sizes[loop] for loop in loops], x.element, scale).at(loops)

    keys, values = operand([*batch, key, depth]), operand([*batch, key, column])
    scale = max(1, sizes[depth]) ** -0.5
    if not b.upstream and b.chance(0.25):
        return _attention_op(
            b, [x, keys, values, operand([*b.some(x.indices[:-1], 0.5), key])], scale
        )
    early = b.chance(0.2)
    queries = b.apply("mul", x, scale) if early else x
    wide = b.pick(x.element, "f64" if x.element == "f64" else "f32")
    miss = _miss(b, "axis", "score's start", "start", "reused", "dropout")
    scores = b.contract(queries, keys, [depth], None if miss == "score's start" else 0, wide)
    scores = _masked(b, scores if early else b.apply("mul", scores, scale), key)
    weights = _softmax(b, scores, _row(b, scores) if miss == "axis" and sizes[key] < 4 else [key])
    if miss == "reused":
        b.values.append(weights)
    if miss == "dropout":
        weights = b.apply("mul", weights, side_operand(b, weights))
    start = None if miss == "start" else 0
    return b.contract(b.cast(weights, x.element), values, [key], start, b.pick(wide, x.element))


def _attention_op(b, operands, scale):
    queries, _, _, bias = operands
    extents, depth, key = b.extents(*operands), queries.indices[-1], queries.rank
    order = b.shuffled([loop for loop in extents if loop not in (depth, key)], 0.4)
    maps = listed(affine_map(i, list(extents)) for i in (*(x.indices for x in operands), order))
    score = "f64" if queries.element == "f64" else "f32"
    region = b.region(
        [score, bias.element],
        lambda s, extra: b.op("add", b.op("mul", s, scale), b.convert(extra, score)),
        "nn.yield",
    )
    names, types = typed(operands[:3]).split(" : ")
    return b.define(
        [extents[loop].size for loop in order],
        [bool(extents[loop].name) for loop in order],
        queries.element,
        f"nn.attention {names} extras({typed([bias])}) maps [{maps}] {region} : {types} -> RESULT",
    )


STEPS = (softmax, norm, attention)

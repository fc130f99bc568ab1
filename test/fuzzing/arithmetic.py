"""Steps that work element by element, reduce, scan, gather or scatter, on every element type."""

from functools import partial
from math import inf, prod

import numpy as np

from fuzzing.builder import DTYPES, FLOATS, INTEGERS, bits, typed

_FLOAT_ORDERS = ("oeq", "one", "olt", "ole", "ogt", "oge", "une", "ult", "uge")
_INTEGER_ORDERS = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "uge")


def as_float(b, x):
    """Integers come down to a size at which later steps do not overflow."""
    if x.element in FLOATS:
        return x

    def body(a):
        a = b.op("remsi", a, 61) if bits(a.element) > 8 else a
        return b.op("mul", b.convert(a, b.element), 1 if a.element == "i1" else 1 / 32)

    return b.map(body, x, element=b.element)


def side_operand(b, x, element=None, share=0.8):
    """A tensor over some of the loops of `x`, in any order, perhaps with a unit dimension."""
    sizes = dict(zip(x.indices, x.shape, strict=True))
    indices = b.shuffled(b.some(x.indices, share), 0.2)
    if b.chance(0.15):
        indices.insert(b.random.randint(0, len(indices)), "0")
    return b.partner([sizes.get(i, 1) for i in indices], element or x.element).at(indices)


def _ordered(b, x, y):
    return b.compare(b.pick(*_FLOAT_ORDERS if x.element in FLOATS else _INTEGER_ORDERS), x, y)


def _float_formula(b, x, y):
    def positive():
        return b.op("add", b.op("math.absf", x), 0.5)

    def bounded():
        return b.op("minimumf", b.op("maximumf", x, -3), 3)

    return b.pick(
        lambda: b.op(b.pick("add", "sub", "mul"), x, y),
        lambda: b.op(b.pick("add", "sub", "mul"), x, y),
        lambda: b.op(b.pick("add", "sub", "mul"), *b.shuffled([x, b.pick(0, 1, -1, 0.3, 2)])),
        lambda: b.op("divf", *b.pick((y, positive()), (x, b.pick(1, 3, -4)))),
        lambda: b.op(b.pick("maximumf", "minimumf", "maxnumf", "minnumf"), x, b.pick(y, 0)),
        lambda: b.select(b.compare("ugt", x, 0), x, 0),
        lambda: b.select(_ordered(b, x, b.pick(y, 0.5)), *b.shuffled([x, b.pick(y, -1)])),
        lambda: b.op(b.pick("negf", "math.absf", "math.tanh", "math.erf"), x),
        lambda: b.op("math." + b.pick("floor", "ceil", "roundeven", "round", "trunc"), x),
        lambda: b.op("math." + b.pick("exp", "exp2", "expm1", "sin", "cos", "atan"), bounded()),
        lambda: b.op("math." + b.pick("log", "log2", "log1p", "sqrt", "rsqrt"), positive()),
        lambda: b.op("math.powf", *b.pick((bounded(), 2), (bounded(), 3), (positive(), -0.5))),
        lambda: b.op("divf", 1, b.op("add", b.op("math.exp", b.op("negf", bounded())), 1)),
        lambda: b.op("math.fma", x, 0.5, y),
        lambda: b.convert(b.convert(x, b.pick(*FLOATS)), x.element),
    )()


def _integer_formula(b, x, y):
    if x.element == "i1":
        return b.op(b.pick("andi", "ori", "xori", "xori"), x, b.pick(y, y, 1))

    def small():
        return b.pick(b.random.randint(1, 7), b.op("ori", b.op("andi", y, 7), 1))

    return b.pick(
        lambda: b.op(b.pick("add", "sub", "mul"), x, b.pick(y, y, 0, 1, -3)),
        lambda: b.op(b.pick("andi", "ori", "xori", "maxsi", "minsi", "maxui", "minui"), x, y),
        lambda: b.op(b.pick("divsi", "divui", "remsi", "remui", "floordivsi"), x, small()),
        lambda: b.op(b.pick("shli", "shrsi", "shrui"), x, small()),
        lambda: b.select(_ordered(b, x, y), x, b.pick(y, 5)),
        lambda: b.op("math.absi", x),
        lambda: b.convert(b.convert(x, b.pick("i8", "i32", "i64")), x.element, b.chance(0.5)),
    )()


def _formula(b, x, y):
    return (_float_formula if x.element in FLOATS else _integer_formula)(b, x, y)


def elementwise(b, x):
    """Its init may be an operand that it reads, and it may have a second result."""
    other = side_operand(b, x)

    def body(a, c):
        for _ in range(b.pick(1, 1, 2, 3)):
            a = _formula(b, a, c)
        return a

    if b.chance(0.2):
        return b.generic([other], [x], lambda c, out: body(out, c))[0]
    if b.chance(0.1):
        inits = [b.empty(b.dims(x), x.element).at() for _ in range(2)]
        first, second = b.generic([x, other], inits, lambda a, c, *_: [body(a, c), body(c, a)])
        b.values.append(second)
        return first
    return b.map(body, x, other)


def chain(b, x):
    """Whole-tensor ops on operands of one shape, which is what memory cores can run."""
    if x.element == "i1":
        return None
    suffix = "f" if x.element in FLOATS else "i"
    for _ in range(b.pick(1, 2, 3)):
        other, name = b.partner(x.shape, x.element), b.pick("add", "sub", "mul")
        if other.type == x.type and b.chance(0.5):
            x = b.like(x, f"arith.{name}{suffix} {x.name}, {other.name} : RESULT")
        elif b.upstream:  # LLVM has dropped the named forms.
            x = b.generate(b.extents(x), x.element, partial(b.op, name), x, other.at())
        else:
            init = b.empty(b.dims(x), x.element)
            x = b.like(x, f"linalg.{name} ins({typed([x, other])}) outs({typed([init])}) -> RESULT")
    return b.apply("maximumf", x, 0) if suffix == "f" and b.chance(0.3) else x


def convert(b, x):
    element = b.pick(*DTYPES, "f32", b.element)
    return b.cast(as_float(b, x) if element in FLOATS else x, element)


def compare(b, x):
    return b.map(lambda a, c: _ordered(b, a, c), x, side_operand(b, x), element="i1")


def where(b, x):
    condition, other = side_operand(b, x, "i1"), side_operand(b, x)
    return b.map(lambda a, c, d: b.select(c, a, d), x, condition, other)


def use_position(b, x):
    """Adds a loop's counter, or keeps a triangle."""
    if not x.rank:
        return None

    def body(a):
        i, j = (b.position(b.pick(*x.indices)) for _ in range(2))
        if x.element == "i1" or b.chance(0.5):
            return b.select(_ordered(b, i, b.op("addi", j, b.pick(0, 1, 2))), a, 0)
        return b.op("add", a, b.convert(b.op("remui", i, 13), x.element))

    return b.map(body, x)


def _combiner(b, element):
    """An op, and its identity."""
    if element in FLOATS:
        extreme = b.pick(("maximumf", -inf), ("minimumf", inf), ("maxnumf", -inf))
        return b.pick(("add", 0), ("add", 0), extreme)
    if element == "i1":
        return b.pick(("ori", 0), ("andi", 1), ("xori", 0))
    least = np.iinfo(INTEGERS[element]).min
    return b.pick(("add", 0), ("sub", 0), ("maxsi", least), ("minui", -1), ("xori", 0), ("mul", 1))


def scaled_down(b, x, terms):
    """A sum, brought back to about the size of its terms."""
    return b.apply("mul", x, 1 / terms) if x.element in FLOATS and terms > 40 else x


def reduce(b, x, combiner=None):
    over = b.some(x.indices, 0.4) or x.indices[-1:]
    terms = prod(x.shape[axis] for axis in over)
    name, identity = combiner or _combiner(b, x.element)
    start = b.pick(identity, identity, None) if terms else None
    if not over or b.chance(0.7) or (b.upstream and start is None):
        result = b.fold(name, x, over, start)
    else:
        kept = {loop: dim for loop, dim in b.extents(x).items() if loop not in over}
        init = b.start(kept, start, x.element)
        region = b.region([x.element] * 2, lambda a, total: b.op(name, total, a), "linalg.yield")
        block, _, body = region.partition("^bb0")[2].partition(":\n")
        text = f"linalg.reduce ins({typed([x])}) outs({typed([init])}) dimensions = {list(over)}"
        result = b.like(init, f"{text} {block} {{\n{body}")
    return scaled_down(b, result, terms) if name == "add" else result


def total(b, x):
    return reduce(b, as_float(b, x).at(), ("add", 0))


def argmax(b, x):
    """As torch-mlir writes it, or with the last of equal elements winning."""
    if not x.size or not x.rank or x.element == "i1" or max(x.shape) > 140:
        return None
    axis, counter = b.pick(*x.indices), b.pick("i32", "i64")
    kept = {loop: dim for loop, dim in b.extents(x).items() if loop != axis}
    is_float = x.element in FLOATS
    inits = [b.start(kept, -inf if is_float else -128, x.element), b.start(kept, 0, counter)]

    def body(a, best, at):
        wins = b.compare(("o" if is_float else "s") + b.pick("gt", "gt", "ge"), a, best)
        larger = b.op("maximumf" if is_float else "maxsi", a, best)
        here = b.convert(b.position(axis), counter)
        return [b.pick(larger, b.select(wins, a, best)), b.select(wins, here, at)]

    largest, position = b.shuffled(b.generic([x], inits, body), 0.3)
    b.values.append(largest)
    return position


def scan(b, x):
    if b.upstream or not x.rank or x.element == "i1":
        return None
    axis, name = b.pick(*x.indices), b.pick("add", "maximumf" if x.element in FLOATS else "minsi")
    region = b.region([x.element] * 2, lambda a, c: b.op(name, a, c), "nn.yield")
    result = b.like(x, f"nn.scan {x.name} axis {axis} {region} : RESULT -> RESULT")
    return scaled_down(b, result, x.shape[axis])


def gather(b, x):
    """Looks up one dimension at given indices, as an embedding or `take_along_axis` does."""
    if not x.size or not x.rank:
        return None
    axis, extents = b.pick(*x.indices), b.extents(x)
    length, others = extents.pop(axis), list(extents)
    loops = b.shuffled([x.rank, *b.some(others, 0.3)])
    shape = [x.shape[n] if n < x.rank else b.new_size(x.size // length.size) for n in loops]
    least = b.pick(0, 0, -length.size)
    table = b.numbers.integers(least, length.size, shape)
    if b.chance(0.15):  # Passes turn an affine table into a plain read.
        table = np.minimum(np.indices(shape)[loops.index(x.rank)], length.size - 1)
    indices = b.given(table, b.pick("i32", "i64")).at(loops)

    def body(index):
        i = b.convert(index, "index")
        if least:
            i = b.select(b.compare("slt", i, 0), b.op("addi", i, length), i)
        return b.extract(x, [i if n == axis else b.position(n) for n in x.indices])

    return b.generate(
        dict(b.shuffled((b.extents(indices) | extents).items())), x.element, body, indices
    )


def scatter(b, x):
    """Replaces or adds to the elements that indices name. Some repeat, and some name none."""
    if not x.rank:
        return None
    axis, point = b.pick(*x.indices), x.rank
    sizes = dict(enumerate(x.shape)) | {point: b.new_size(x.size)}
    loops = [point if n == axis else n for n in x.indices]
    values = b.partner([sizes[n] for n in loops], x.element).at(loops)
    loops = [n for n in loops if n == point or b.chance(0.3)]
    table = b.numbers.integers(-1, sizes[axis] + 1, [sizes[n] for n in loops])
    indices, adds = b.given(table, "i64").at(loops), x.element != "i1" and b.chance(0.5)

    def body(index, new, old):
        hit = b.compare("eq", index, b.convert(b.position(axis), "i64"))
        return b.select(hit, b.op("add", old, new) if adds else new, old)

    return b.generic([indices, values], [x], body)[0]


def look_up(b, x):
    """Uses computed integers as rows of a table."""
    if x.element not in ("i8", "i32", "i64"):
        return None
    rows = b.pick(1, 7, 33)
    table = b.partner([rows, b.new_size(x.size)], b.element)

    def body(a):
        return b.extract(table, [b.convert(b.op("remui", a, rows), "index"), b.position(x.rank)])

    return b.generate(b.extents(x) | {x.rank: b.dim(table, 1)}, table.element, body, x)


POINTWISE = (elementwise, elementwise, elementwise, chain, convert, compare, where, use_position)
FOLDS = (reduce, reduce, argmax, scan, gather, scatter)
STEPS = (*POINTWISE, *FOLDS, convert, look_up)

"""Steps that move elements and compute nothing.

Like every step, each takes a builder and a tensor, and returns a new tensor or None.
"""

from math import prod

from fuzzing.builder import Dim, Scalar, listed, typed


def transpose(b, x):
    order = b.shuffled(range(x.rank))
    extents = {axis: b.dim(x, axis) for axis in order}
    if not x.rank or b.chance(0.5):
        return b.generate(extents, x.element, lambda a: a, x)
    init = b.empty(list(extents.values()), x.element)
    return b.like(
        init, f"linalg.transpose ins({typed([x])}) outs({typed([init])}) permutation = {order}"
    )


def broadcast(b, x):
    new, extents = b.random.randint(0, x.rank), list(b.extents(x).items())
    extents.insert(new, (x.rank, run_time(b, b.new_size(x.size, 4))))
    if b.chance(0.6):
        return b.generate(dict(extents), x.element, lambda a: a, x)
    init = b.empty([dim for _, dim in extents], x.element)
    return b.like(
        init, f"linalg.broadcast ins({typed([x])}) outs({typed([init])}) dimensions = [{new}]"
    )


def diagonal(b, x):
    twins = [(m, n) for n in range(x.rank) for m in range(n) if x.shape[m] == x.shape[n]]
    if not twins:
        return None
    first, second = b.pick(*twins)
    return b.map(lambda a: a, x.at(first if axis == second else axis for axis in range(x.rank)))


def reindex(b, x):
    """Reads each dimension forwards, backwards, rolled, clamped, or as a dynamic broadcast does."""
    dims = b.dims(x)

    def index(axis):
        i, size = b.position(axis), b.scalar(dims[axis], "index")
        return b.pick(
            lambda: b.op("addi", i, 0),
            lambda: b.op("subi", b.op("subi", size, 1), i),
            lambda: b.select(b.compare("eq", size, 1), 0, i),
            lambda: b.op("remui", b.op("addi", i, 2), b.op("maxsi", size, 1)),
            lambda: b.op("maxsi", b.op("subi", i, 1), 0),
            lambda: b.op("divui", i, 2),
        )()

    return b.generate(b.extents(x), x.element, lambda: b.extract(x, map(index, range(x.rank))))


def collapse(b, x):
    groups = []
    for axis in range(x.rank):
        if groups and b.chance(0.5):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    if len(groups) == x.rank:
        return None
    return b.define(
        [prod(x.shape[axis] for axis in group) for group in groups],
        [any(x.dynamic[axis] for axis in group) for group in groups],
        x.element,
        f"tensor.collapse_shape {x.name} {groups} : {x.type} into RESULT",
    )


def expand(b, x):
    if not x.rank:
        return None
    axis, dims = b.random.randrange(x.rank), b.dims(x)
    whole = dims[axis]
    factor = b.pick(*(n for n in (1, 2, 3, 4, 5, 6, 11, 16) if whole.size % n == 0))
    name = whole.name and b.op("divsi", Scalar(whole.name, "index"), factor).name
    dims[axis : axis + 1] = b.shuffled([Dim(whole.size // factor, name), Dim(factor)])
    groups = [[n + (n > axis)] + [n + 1] * (n == axis) for n in range(x.rank)]
    text = f"tensor.expand_shape {x.name} {groups} output_shape [{listed(dims)}]"
    return _sized(b, dims, x.element, f"{text} : {x.type} into RESULT")


def reshape(b, x):
    """To the sizes of a tensor of equal volume, in any order."""
    like = b.pick(x, *(value for value in b.values if x.size and value.size == x.size))
    if not like.rank:
        return None
    dims, sizes = b.shuffled(b.dims(like)), f"tensor<{like.rank}xindex>"
    names = listed(b.scalar(dim, "index").name for dim in dims)
    shape = b.emit(f"tensor.from_elements {names} : {sizes}")
    text = f"tensor.reshape {x.name}({shape}) : ({x.type}, {sizes}) -> RESULT"
    return _sized(b, dims, x.element, text)


def cast_shape(b, x, dynamic=None):
    dynamic = [b.chance(b.dynamic_share) for _ in x.shape] if dynamic is None else dynamic
    return b.define(x.shape, dynamic, x.element, f"tensor.cast {x.name} : {x.type} to RESULT")


def extract_slice(b, x):
    brackets, dims = _pick_slice(b, x)
    kept = [dim for dim in dims if dim != Dim(1) or b.chance(0.5)]
    text = f"tensor.extract_slice {x.name}{brackets} : {x.type} to RESULT"
    return _sized(b, kept, x.element, text)


def insert_slice(b, x):
    brackets, dims = _pick_slice(b, x)
    part = b.partner([dim.size for dim in dims], x.element)
    part = cast_shape(b, part, [bool(dim.name) for dim in dims])
    text = f"tensor.insert_slice {part.name} into {x.name}{brackets} : {part.type} into RESULT"
    return b.like(x, text)


def move_element(b, x):
    if not x.size:
        return None
    source, target = ([run_time(b, b.random.randrange(n)) for n in x.shape] for _ in range(2))
    value, at = b.extract(x, source), listed(b.scalar(i, "index").name for i in target)
    return b.like(x, f"tensor.insert {value.name} into {x.name}[{at}] : RESULT")


def concat(b, x):
    if not x.rank:
        return None
    axis, parts = b.random.randrange(x.rank), [x]
    for _ in range(b.pick(1, 1, 2)):
        length = b.pick(0 if 0 in b.sizes else 3, 1, 2, x.shape[axis], x.shape[axis])
        parts.append(b.partner([*x.shape[:axis], length, *x.shape[axis + 1 :]], x.element))
    return _joined(b, x, b.shuffled(parts), axis)


def _joined(b, x, parts, axis):
    shape = [sum(p.shape[n] for p in parts) if n == axis else x.shape[n] for n in range(x.rank)]
    dynamic = [(any if n == axis else all)(p.dynamic[n] for p in parts) for n in range(x.rank)]
    names, types = listed(p.name for p in parts), listed(p.type for p in parts)
    text = f"tensor.concat dim({axis}) {names} : ({types}) -> RESULT"
    return b.define(shape, dynamic, x.element, text)


def swap_parts(b, x):
    """Cuts a static dimension in two and joins the parts again, as a rotary embedding does."""
    axes = [axis for axis in x.indices if x.shape[axis] > 1 and not x.dynamic[axis]]
    if not axes:
        return None
    axis, parts = b.pick(*axes), []
    cut = b.pick(x.shape[axis] // 2, b.random.randrange(1, x.shape[axis]))
    for start, size in b.shuffled([(0, cut), (cut, x.shape[axis] - cut)]):
        dims = [Dim(size) if n == axis else dim for n, dim in enumerate(b.dims(x))]
        offsets = [start * (n == axis) for n in x.indices]
        text = f"tensor.extract_slice {x.name}{offsets} [{listed(dims)}] {[1] * x.rank}"
        part = _sized(b, dims, x.element, f"{text} : {x.type} to RESULT").at()
        parts.append(b.apply("sub", 1, part) if b.chance(0.4) else part)
    return _joined(
        b, x, [part if part.indices == x.indices else _in_order(b, part) for part in parts], axis
    )


def _in_order(b, x):
    return b.generate(dict(sorted(b.extents(x).items())), x.element, lambda a: a, x)


def pack(b, x):
    if not x.size or not x.rank or any(x.dynamic):
        return None
    axis, tile = b.pick(*x.indices), b.pick(2, 3, 16)
    shape = [-(-n // tile) if each == axis else n for each, n in enumerate(x.shape)]
    init, fill = b.empty(list(map(Dim, [*shape, tile])), x.element), b.scalar(1, x.element)
    text = (
        f"padding_value({fill.name} : {x.element}) inner_dims_pos = [{axis}] inner_tiles = [{tile}]"
    )
    return b.like(init, f"linalg.pack {x.name} {text} into {init.name} : {x.type} -> RESULT")


def pad(b, x):
    if not x.rank:
        return None
    amounts = [b.pick((0, 0), (0, 0), (1, 1), (0, 2), (3, 0)) for _ in x.shape]
    amounts = [[run_time(b, n) if n else Dim(0) for n in pair] for pair in amounts]
    return padded(b, x, amounts, b.pick(0, 1))


def padded(b, x, amounts, number):
    """`amounts` holds two `Dim`s for each dimension."""
    low, high = (listed(side) for side in zip(*amounts, strict=True))
    fill = b.scalar(number, x.element)
    region = b.region(["index"] * x.rank, lambda *_: fill, "tensor.yield")
    return b.define(
        [n + sum(dim.size for dim in pair) for n, pair in zip(x.shape, amounts, strict=True)],
        [d or any(dim.name for dim in pair) for d, pair in zip(x.dynamic, amounts, strict=True)],
        x.element,
        f"tensor.pad {x.name} low[{low}] high[{high}] {region} : {x.type} to RESULT",
    )


def run_time(b, number):
    """The number, perhaps computed in a way that hides it until run time."""
    dims = [(x, n) for x in b.values for n in range(x.rank) if x.dynamic[n]]
    if not dims or not b.chance(b.dynamic_share):
        return Dim(number)
    dim = b.dim(*b.pick(*dims))
    return Dim(number, b.op("addi", b.scalar(dim, "index"), number - dim.size).name)


def _sized(b, dims, element, text):
    return b.define([dim.size for dim in dims], [bool(dim.name) for dim in dims], element, text)


def _pick_slice(b, x):
    """The brackets of a random slice, and the sizes of the part."""
    entries = []
    for axis, length in enumerate(x.shape):
        if not length or b.chance(0.5):
            entries.append((0, b.dim(x, axis), 1))
            continue
        offset, stride = b.random.randrange(length), b.pick(1, 1, 2, 3)
        size = b.random.randint(int(0 not in b.sizes), len(range(offset, length, stride)))
        entries.append([run_time(b, number) for number in (offset, size, stride)])
    brackets = " ".join(f"[{listed(entry[n] for entry in entries)}]" for n in range(3))
    return brackets, [entry[1] for entry in entries]


STEPS = (
    *(transpose, broadcast, diagonal, reindex, collapse, expand, reshape, cast_shape),
    *(extract_slice, insert_slice, move_element, concat, swap_parts, pack, pad),
)

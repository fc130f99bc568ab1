"""Writes a function on tensors, and its inputs, making random choices of form on the way."""

import random
from math import prod
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {"i1": np.bool_, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64}
DTYPES = FLOATS | INTEGERS


def listed(entries):
    return ", ".join(map(str, entries))


def bits(element):
    return int(element.lstrip("bfi"))


def literal(number, element):
    if element not in FLOATS:
        return str(int(number))
    rounded = np.array(number, FLOATS[element])
    if np.isfinite(rounded):
        return f"{float(rounded):.17e}"
    return f"0x{rounded.tobytes()[::-1].hex().upper()}"


class Scalar(NamedTuple):
    name: str
    element: str


class Dim(NamedTuple):
    size: int
    name: str | None = None
    """The value that holds a dynamic size."""

    def __str__(self):
        return self.name or str(self.size)


class Tensor(NamedTuple):
    name: str
    shape: tuple
    dynamic: tuple
    element: str
    indices: tuple = ()
    """For each dimension, a loop's number, or an expression in loops such as `{0} * 2 + {3}`."""

    @property
    def rank(self):
        return len(self.shape)

    @property
    def size(self):
        return prod(self.shape)

    @property
    def type(self):
        pairs = zip(self.shape, self.dynamic, strict=True)
        return f"tensor<{''.join('?x' if d else f'{n}x' for n, d in pairs)}{self.element}>"

    def at(self, indices=None):
        return self._replace(indices=tuple(range(self.rank) if indices is None else indices))


def typed(tensors):
    return f"{listed(x.name for x in tensors)} : {listed(x.type for x in tensors)}"


def affine_map(indices, loops):
    names = dict.fromkeys(range(max(loops, default=0))) | {
        loop: f"d{n}" for n, loop in enumerate(loops)
    }
    by_number = [names[loop] for loop in sorted(names)]
    results = (i.format(*by_number) if isinstance(i, str) else names[i] for i in indices)
    return f"affine_map<({listed(names[loop] for loop in loops)}) -> ({listed(results)})>"


class Builder:
    """`layout` gives the layout to pin a tensor to, if any. `upstream` avoids Layline's own ops."""

    def __init__(self, seed, layout=None, upstream=False):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        # Pins have choices of their own, so that a seed is the same program on every target.
        self._layout, self._pin_random = layout, random.Random(-seed - 1)
        self.upstream = upstream
        self.sizes, self.room, self.element = (1, 2, 3), 4000, "f32"
        self.dynamic_share = self.pin_share = self.special_share = 0
        self.arguments, self.inputs, self.values = [], [], []
        self._lines, self._count, self._dims, self._loops = [], 0, {}, []

    def text(self, results):
        arguments = listed(f"{x.name}: {x.type}" for x in self.arguments)
        head = f"func.func @main({arguments}) -> ({listed(x.type for x in results)}) {{"
        return "\n".join([head, *self._lines, f"  return {typed(results)}", "}\n"])

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *options):
        return self.random.choice(options)

    def shuffled(self, items, share=1):
        items = list(items)
        return self.random.sample(items, len(items)) if self.chance(share) else items

    def some(self, items, share):
        return [item for item in items if self.chance(share)]

    def new_size(self, *beside):
        """A size that leaves a tensor with these other sizes within the room."""
        most = max(2, min(self.sizes), self.room // max(1, prod(beside)))
        return self.random.choice([n for n in self.sizes if n <= most])

    def new_shape(self, rank):
        shape = []
        for _ in range(rank):
            shape.append(self.new_size(*shape))
        return self.shuffled(shape)

    def fresh_name(self):
        self._count += 1
        return f"%v{self._count}"

    def emit(self, text):
        name = self.fresh_name()
        self._lines.append(f"  {name} = {text}")
        return name

    def define(self, shape, dynamic, element, text):
        """`text` has `RESULT` in place of the result's type."""
        value = Tensor("", tuple(shape), tuple(dynamic), element)
        return value._replace(name=self.emit(text.replace("RESULT", value.type)))

    def like(self, x, text):
        return self.define(x.shape, x.dynamic, x.element, text).at(x.indices)

    def region(self, elements, body, terminator):
        """The text of a region in which `body` takes scalars and returns one or several."""
        outer, self._lines = self._lines, []
        arguments = [Scalar(self.fresh_name(), element) for element in elements]
        results = body(*arguments)
        results = [results] if isinstance(results, Scalar) else results
        names, types = (listed(each) for each in zip(*results, strict=True))
        lines, self._lines = [*self._lines, f"  {terminator} {names} : {types}"], outer
        block = listed(f"{name}: {element}" for name, element in arguments)
        return "\n  ".join(["{", f"^bb0({block}):", *lines, "}"])

    # Scalars

    def scalar(self, number, element):
        if isinstance(number, Scalar):
            return number
        if isinstance(number, Dim):
            return (
                Scalar(number.name, element) if number.name else self.scalar(number.size, element)
            )
        return Scalar(self.emit(f"arith.constant {literal(number, element)} : {element}"), element)

    def op(self, name, *operands, result=None):
        """An op, of `arith` unless it says otherwise, on scalars and numbers of one type."""
        element = next(x.element for x in operands if isinstance(x, Scalar))
        if name in ("add", "sub", "mul"):
            name += "f" if element in FLOATS else "i"
        if name[:3] in ("add", "mul"):
            operands = self.shuffled(operands)
        names = listed(self.scalar(x, element).name for x in operands)
        name = name if "." in name else f"arith.{name}"
        return Scalar(self.emit(f"{name} {names} : {element}"), result or element)

    def compare(self, predicate, a, b):
        return self.op(f"cmp{'f' if a.element in FLOATS else 'i'} {predicate},", a, b, result="i1")

    def select(self, condition, yes, no):
        element = next(x.element for x in (yes, no) if isinstance(x, Scalar))
        names = listed(self.scalar(x, element).name for x in (condition, yes, no))
        return Scalar(self.emit(f"arith.select {names} : {element}"), element)

    def convert(self, x, element, signed=True):
        old, sign = x.element, "s" if signed and x.element != "i1" else "u"
        if old == element:
            return x
        if "index" in (old, element):
            if old in FLOATS or element in FLOATS or old == "i1":
                return self.convert(self.convert(x, "i64"), element)
            name = "index_cast"
        elif element == "i1":
            return self.compare("ogt" if old in FLOATS else "sgt", x, 0)
        elif old in FLOATS and element in FLOATS:
            if bits(old) == bits(element):
                return self.convert(self.convert(x, "f32"), element)
            name = "extf" if bits(old) < bits(element) else "truncf"
        elif old in FLOATS:  # Out of range, the result would be undefined.
            x, name = self.op("minnumf", self.op("maxnumf", x, -100), 100), "fptosi"
        elif element in FLOATS:
            name = f"{sign}itofp"
        else:
            name = f"ext{sign}i" if bits(old) < bits(element) else "trunci"
        return Scalar(self.emit(f"arith.{name} {x.name} : {old} to {element}"), element)

    def position(self, loop):
        """Inside the body of a generic."""
        return Scalar(self.emit(f"linalg.index {self._loops.index(loop)} : index"), "index")

    def extract(self, x, indices):
        at = listed(self.scalar(index, "index").name for index in indices)
        return Scalar(self.emit(f"tensor.extract {x.name}[{at}] : {x.type}"), x.element)

    # Tensors

    def dim(self, x, axis):
        if x.dynamic[axis] and (x.name, axis) not in self._dims:
            text = f"tensor.dim {x.name}, {self.scalar(axis, 'index').name} : {x.type}"
            self._dims[x.name, axis] = self.emit(text)
        return Dim(x.shape[axis], self._dims.get((x.name, axis)))

    def dims(self, x):
        return [self.dim(x, axis) for axis in range(x.rank)]

    def array(self, shape, element, scale=1):
        """Floats are exact in f32, and some arrays lie on a coarse grid, where ties are common."""
        if element not in FLOATS:
            low, high = (0, 2) if element == "i1" else self.pick((-3, 4), (-100, 100))
            return self.numbers.integers(low, high, shape).astype(DTYPES[element])
        values = self.numbers.standard_normal(shape)
        values = np.round(values * 2) / 2 if self.chance(0.3) else values
        if self.chance(self.special_share):
            specials = self.numbers.choice([np.nan, np.inf, -np.inf, -0.0], shape)
            values = np.where(self.numbers.random(shape) < 0.05, specials, values)
        return np.asarray(values * scale, np.float32).astype(FLOATS[element])

    def argument(self, data, element):
        dynamic = tuple(self.chance(self.dynamic_share) for _ in data.shape)
        self.arguments.append(Tensor(f"%arg{len(self.inputs)}", data.shape, dynamic, element))
        self.inputs.append(np.asarray(data, DTYPES[element]))
        return self.pinned(self.arguments[-1])

    def constant(self, data, element):
        data = np.asarray(data, DTYPES[element])
        text = str(data.tolist()).lower() if element == "i1" else f'"0x{data.tobytes().hex()}"'
        static = [False] * data.ndim
        return self.define(data.shape, static, element, f"arith.constant dense<{text}> : RESULT")

    def given(self, data, element):
        """These values, as a constant or an argument."""
        is_constant = 0 < data.size < 1500 and self.chance(0.3)
        return (self.constant if is_constant else self.argument)(data, element)

    def partner(self, shape, element, scale=1):
        """An earlier value, a constant or a new argument."""
        shape = tuple(shape)
        earlier = [x for x in self.values if (x.shape, x.element) == (shape, element)]
        if earlier and self.chance(0.5):
            return self.random.choice(earlier)
        if self.chance(0.05):
            return self.filled(list(map(Dim, shape)), self.pick(0, 1, 1), element)
        return self.given(self.array(shape, element, scale), element)

    def pinned(self, x):
        if not (self._layout and x.rank and self._pin_random.random() < self.pin_share):
            return x
        layout = self._layout(x, self._pin_random)
        return self.like(x, f"layout.pin {x.name} as {layout} : RESULT")

    def empty(self, dims, element):
        sizes = listed(dim.name for dim in dims if dim.name)
        shape, dynamic = [dim.size for dim in dims], [bool(dim.name) for dim in dims]
        return self.define(shape, dynamic, element, f"tensor.empty({sizes}) : RESULT")

    def filled(self, dims, number, element):
        value, init = self.scalar(number, element), self.empty(dims, element)
        text = f"linalg.fill ins({value.name} : {element}) outs({typed([init])}) -> RESULT"
        return self.like(init, text)

    def generic(self, inputs, inits, body):
        """Loops are those that the operands' `indices` name. `body` also takes the inits."""
        operands = [*inputs, *inits]
        loops = [i for x in (*inits, *inputs) for i in x.indices if isinstance(i, int)]
        self._loops = loops = self.shuffled(dict.fromkeys(loops), 0.3)
        maps = listed(affine_map(x.indices, loops) for x in operands)
        kinds = listed('"parallel"' if n in inits[0].indices else '"reduction"' for n in loops)
        region = self.region([x.element for x in operands], body, "linalg.yield")
        names = [self.fresh_name() for _ in inits]
        self._lines.append(
            f"  {listed(names)} = linalg.generic "
            f"{{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{f'ins({typed(inputs)}) ' if inputs else ''}outs({typed(inits)}) {region} "
            f"-> ({listed(x.type for x in inits)})"
        )
        return [init._replace(name=name) for init, name in zip(inits, names, strict=True)]

    def extents(self, *tensors):
        """The size of each loop that indexes these tensors, in order of appearance."""
        found = {}
        for x in tensors:
            for axis, loop in enumerate(x.indices):
                if isinstance(loop, int) and loop not in found:
                    found[loop] = self.dim(x, axis)
        return found

    def generate(self, extents, element, body, *inputs):
        """A tensor with a dimension for each loop in `extents`. `body` takes only the inputs."""
        init = self.empty(list(extents.values()), element).at(extents)
        return self.generic(inputs, [init], lambda *scalars: body(*scalars[:-1]))[0]

    def map(self, body, *inputs, element=None):
        extents = dict(self.shuffled(self.extents(*inputs).items(), 0.1))
        return self.generate(extents, element or inputs[0].element, body, *inputs)

    def apply(self, name, *operands):
        """An op on tensors with `indices`, and on numbers."""
        tensors = [x for x in operands if isinstance(x, Tensor)]

        def body(*scalars):
            left = iter(scalars)
            return self.op(name, *(next(left) if isinstance(x, Tensor) else x for x in operands))

        return self.map(body, *tensors)

    def cast(self, x, element):
        if x.element == element:
            return x
        return self.map(lambda a: self.convert(a, element), x, element=element)

    def start(self, extents, number, element):
        """The init of a reduction: a number, or arbitrary values for None."""
        dims = list(extents.values())
        if number is None:
            return self.partner([dim.size for dim in dims], element).at(extents)
        return self.filled(dims, number, element).at(extents)

    def fold(self, name, x, over, start=0):
        kept = {loop: dim for loop, dim in self.extents(x).items() if loop not in over}
        init = self.start(kept, start, x.element)
        return self.generic([x], [init], lambda a, total: self.op(name, total, a))[0]

    def contract(self, a, b, over, start=0, element=None, extents=None):
        element = element or a.element
        extents = (extents or self.extents(a, b)).items()
        kept = dict(self.shuffled([each for each in extents if each[0] not in over], 0.3))

        def body(x, y, total):
            product = self.op("mul", self.convert(x, element), self.convert(y, element))
            return self.op("add", total, product)

        return self.generic(self.shuffled([a, b]), [self.start(kept, start, element)], body)[0]

"""Writes functions of `linalg.generic` ops from arithmetic on tensors with one-letter dimensions.

Given a seed, the order of each result's dimensions and of commutative operands is random.
"""

import random
from dataclasses import dataclass, replace

import numpy as np
from support import apply_passes, assert_same_results

_SUM = "arith.addf"


def literal(number, element):
    if element[0] == "i":
        return str(int(number))
    if np.isneginf(number):
        return {"f64": "0xFFF0000000000000", "f32": "0xFF800000", "f16": "0xFC00"}.get(
            element, "0xFF80"
        )
    return f"{number:.17e}"


class Program:
    def __init__(self, seed=None, dynamic="", **sizes):
        self.random = None if seed is None else random.Random(seed)
        self.numbers = np.random.default_rng(seed or 0)
        self.sizes, self.dynamic = sizes, dynamic
        self.arguments, self.inputs, self.lines, self.extents = [], [], [], {}

    def shuffled(self, items):
        return self.random.sample(list(items), len(items)) if self.random else list(items)

    def emit(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def data(self, dims):
        return self.numbers.standard_normal([self.sizes[dim] for dim in dims])

    def input(self, dims, element="f32", data=None):
        tensor = Tensor(self, f"%arg{len(self.arguments)}", dims, element)
        self.arguments.append(tensor)
        self.inputs.append(self.data(dims) if data is None else np.asarray(data))
        for axis, dim in enumerate(dims):
            if dim in self.dynamic and dim not in self.extents:
                position = self.scalar(axis, "index")
                self.extents[dim] = self.emit(f"tensor.dim {tensor.name}, {position} : {tensor}")
        return tensor

    def constant(self, dims, data=None, element="f32"):
        dtype = {"f32": np.float32, "i64": np.int64}[element]
        array = np.asarray(self.data(dims) if data is None else data, dtype)
        tensor = Tensor(self, "", dims, element)
        value = f'dense<"0x{array.tobytes().hex()}">'
        return replace(tensor, name=self.emit(f"arith.constant {value} : {tensor}"))

    def scalar(self, number, element):
        return self.emit(f"arith.constant {literal(number, element)} : {element}")

    def empty(self, dims, element):
        tensor = Tensor(self, "", dims, element)
        sizes = ", ".join(self.extents[dim] for dim in dims if dim in self.dynamic)
        return replace(tensor, name=self.emit(f"tensor.empty({sizes}) : {tensor}"))

    def generic(self, inputs, init, body):
        """In `body`, the inputs are %a, %b and %c, the init is %o and the result is %r."""
        operands = [*inputs, init]
        loops = list(dict.fromkeys(init.dims + "".join(x.dims for x in inputs)))
        maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(x.dims)})>" for x in operands)
        kinds = ('"parallel"' if loop in init.dims else '"reduction"' for loop in loops)
        ins = f"ins({', '.join(x.name for x in inputs)} : {', '.join(map(str, inputs))})"
        names = [*"abc"[: len(inputs)], "o"]
        arguments = ", ".join(f"%{n}: {x.element}" for n, x in zip(names, operands, strict=True))
        name = self.emit(
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}], "
            f"iterator_types = [{', '.join(kinds)}]}} {ins if inputs else ''} "
            f"outs({init.name} : {init}) {{\n^bb0({arguments}):\n{body}\n"
            f"linalg.yield %r : {init.element}\n}} -> {init}"
        )
        return replace(init, name=name)

    def map(self, body, *inputs, element=None):
        dims = "".join(self.shuffled(dict.fromkeys("".join(x.dims for x in inputs))))
        return self.generic(inputs, self.empty(dims, element or inputs[-1].element), body)

    def fill(self, dims, number, element="f32"):
        body = f"%r = arith.constant {literal(number, element)} : {element}"
        return self.generic([], self.empty(dims, element), body)

    def iota(self, dim):
        body = "%n = linalg.index 0 : index\n%r = arith.index_cast %n : index to i64"
        return self.generic([], self.empty(dim, "i64"), body)

    def contract(self, a, b, over, start=0.0):
        dims = "".join(self.shuffled([d for d in dict.fromkeys(a.dims + b.dims) if d not in over]))
        init = start if isinstance(start, Tensor) else self.fill(dims, start, a.element)
        body = f"%p = arith.mulf %a, %b : {a.element}\n%r = {_SUM} %o, %p : {a.element}"
        return self.generic(self.shuffled([a, b]), init, body)

    def concat(self, parts, old, new):
        """Joins tensors along the dimension at which the first has `old`, and calls it `new`."""
        result = replace(parts[0], dims=parts[0].dims.replace(old, new))
        names, types = (", ".join(map(f, parts)) for f in (lambda x: x.name, str))
        axis = result.dims.index(new)
        return replace(
            result, name=self.emit(f"tensor.concat dim({axis}) {names} : ({types}) -> {result}")
        )

    def text(self, *results):
        arguments = ", ".join(f"{x.name}: {x}" for x in self.arguments)
        types = ", ".join(map(str, results))
        body = [*self.lines, f"return {', '.join(x.name for x in results)} : {types}"]
        return f"func.func @main({arguments}) -> ({types}) {{\n" + "\n".join(body) + "\n}\n"


@dataclass(frozen=True)
class Tensor:
    program: Program
    name: str
    dims: str
    element: str

    def __str__(self):
        sizes = ("?" if d in self.program.dynamic else self.program.sizes[d] for d in self.dims)
        return f"tensor<{''.join(f'{size}x' for size in sizes)}{self.element}>"

    def apply(self, op, other=None, element=None, swapped=False):
        """`op`, which may end in a predicate, on this and perhaps another tensor or a number."""
        operands, inputs = ["%a"], [self]
        if isinstance(other, Tensor):
            operands, inputs = ["%a", "%b"], [self, other]
        elif other is not None:
            operands.append(self.program.scalar(other, self.element))
        if op in (_SUM, "arith.mulf"):
            operands = self.program.shuffled(operands)
        listed = ", ".join(operands[::-1] if swapped else operands)
        return self.program.map(f"%r = {op} {listed} : {self.element}", *inputs, element=element)

    def __add__(self, other):
        return self.apply(_SUM, other)

    def __sub__(self, other):
        return self.apply("arith.subf", other)

    def __mul__(self, other):
        return self.apply("arith.mulf", other)

    def __truediv__(self, other):
        return self.apply("arith.divf", other)

    def __rtruediv__(self, other):
        return self.apply("arith.divf", other, swapped=True)

    def __rsub__(self, other):
        return self.apply("arith.subf", other, swapped=True)

    def __neg__(self):
        return self.apply("arith.negf")

    def compare(self, predicate, other):
        return self.apply(f"arith.cmp{self.element[0].replace('b', 'f')} {predicate},", other, "i1")

    def select(self, yes, no):
        return self.program.map(f"%r = arith.select %a, %b, %c : {no.element}", self, yes, no)

    def cast(self, op, element):
        body = f"%r = arith.{op} %a : {self.element} to {element}"
        return self.program.map(body, self, element=element)

    def checked(self, limit):
        """The absolute value, which is asserted to be below `limit`."""
        bound = self.program.scalar(limit, self.element)
        body = (
            f"%r = math.absf %a : {self.element}\n"
            f"%ok = arith.cmpf olt, %r, {bound} : {self.element}\n"
            'cf.assert %ok, "too large"'
        )
        return self.program.map(body, self)

    def reduce(self, over, op=_SUM, start=0.0):
        dims = "".join(self.program.shuffled([dim for dim in self.dims if dim not in over]))
        init = self.program.fill(dims, start, self.element)
        return self.program.generic([self], init, f"%r = {op} %a, %o : {self.element}")

    def mean(self, over):
        return self.reduce(over) / np.prod([self.program.sizes[dim] for dim in over])

    def named(self, dims):
        return replace(self, dims=dims)

    def slice(self, old, new, start):
        """The part from `start` of the dimension `old`, with the size of `new`."""
        result = self.named(self.dims.replace(old, new))
        offsets = [start if dim == old else 0 for dim in self.dims]
        sizes = [self.program.sizes[dim] for dim in result.dims]
        text = f"{self.name}{offsets} {sizes} {[1] * len(sizes)} : {self} to {result}"
        return replace(result, name=self.program.emit(f"tensor.extract_slice {text}"))

    def gather(self, *indices):
        """One integer tensor of indices for each dimension."""
        names = "abc"[: len(indices)]
        casts = "".join(f"%i{n} = arith.index_cast %{n} : i64 to index\n" for n in names)
        at = ", ".join(f"%i{n}" for n in names)
        body = f"{casts}%r = tensor.extract {self.name}[{at}] : {self}"
        return self.program.map(body, *indices, element=self.element)


def transformed(program, results, passes, tolerance=None):
    """The function after `passes`, which must keep its results and then have nothing to add."""
    module = assert_same_results(
        program.text(*results), passes, program.inputs, tolerance=tolerance
    )
    last = passes[-1] if isinstance(passes, list) else passes
    assert apply_passes(module, last).is_structurally_equivalent(module), "not idempotent"
    return module.body.block.first_op


def kernels(function):
    """The names of the function's own ops that compute tensors."""
    ignored = ("arith.", "tensor.empty", "tensor.dim", "func.return")
    return [op.name for op in function.body.ops if not op.name.startswith(ignored)]


def count(op, name):
    return sum(inner.name == name for inner in op.walk())

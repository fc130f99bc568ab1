"""Seeded random programs of views and arithmetic, over odd, unit, empty and dynamic sizes."""

import random
from math import prod
from typing import NamedTuple

import numpy as np


class Tensor(NamedTuple):
    name: str
    shape: tuple
    dynamic: tuple

    @property
    def rank(self):
        return len(self.shape)

    @property
    def type(self):
        dims = "".join(
            "?x" if d else f"{n}x" for n, d in zip(self.shape, self.dynamic, strict=True)
        )
        return f"tensor<{dims}f32>"


def _listed(entries):
    return ", ".join(map(str, entries))


def _loops(axes):
    return [f"d{axis}" for axis in axes]


class Program:
    """`text` is a function that is valid for `inputs`."""

    def __init__(self, seed, dynamic):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.dynamic_share = 0.4 if dynamic else 0
        self.lines, self.arguments, self.inputs, self.values = [], [], [], []
        sizes = [1, 2, 3, 4, 5, 6, 8, 12] + [0] * (seed % 5 == 0)
        current = self.argument(self.random.choices(sizes, k=self.random.randint(1, 4)))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.random.randint(2, 12)):
            self.values.append(current)
            if self.random.random() < 0.15 or prod(current.shape) > 3000 or current.rank > 5:
                current = self.random.choice(self.values)
            current = self.random.choice(steps)(current) or current
        results = [current, self.random.choice(self.values)]
        types = _listed(result.type for result in results)
        self.text = "\n".join(
            [
                f"func.func @main({_listed(self.arguments)}) -> ({types}) {{",
                *self.lines,
                f"  return {_listed(result.name for result in results)} : {types}",
                "}",
            ]
        )

    def emit(self, text):
        self.lines.append(f"  %v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def define(self, shape, dynamic, text):
        """`text` has `RESULT` in place of the result's type."""
        value = Tensor("", tuple(shape), tuple(dynamic))
        return value._replace(name=self.emit(text.replace("RESULT", value.type)))

    def chance_dynamic(self):
        return self.random.random() < self.dynamic_share

    def array(self, shape):
        return self.numbers.integers(-3, 4, shape).astype(np.float32)

    def argument(self, shape):
        name = f"%arg{len(self.inputs)}"
        value = Tensor(name, tuple(shape), tuple(self.chance_dynamic() for _ in shape))
        self.arguments.append(f"{name}: {value.type}")
        self.inputs.append(self.array(shape))
        return value

    def partner(self, shape):
        """An earlier value, a constant or a new argument of the given shape."""
        earlier = [value for value in self.values if value.shape == tuple(shape)]
        choice = self.random.random()
        if earlier and choice < 0.5:
            return self.random.choice(earlier)
        if choice < 0.75 and 0 < prod(shape) < 500:
            data = 2.0 if choice < 0.1 else self.array(shape).tolist()
            return self.define(
                shape, [False] * len(shape), f"arith.constant dense<{data}> : RESULT"
            )
        return self.argument(shape)

    def index(self, number):
        return self.emit(f"arith.constant {number} : index")

    def size(self, value, axis):
        if not value.dynamic[axis]:
            return value.shape[axis]
        return self.emit(f"tensor.dim {value.name}, {self.index(axis)} : {value.type}")

    def arithmetic(self, op, size, number):
        return self.emit(f"arith.{op} {size}, {self.index(number)} : index")

    def empty(self, dims):
        """`dims` holds a (value, axis) pair or a number for each dimension."""
        sizes = [dim if isinstance(dim, int) else self.size(*dim) for dim in dims]
        shape = [dim if isinstance(dim, int) else dim[0].shape[dim[1]] for dim in dims]
        given = _listed(size for size in sizes if isinstance(size, str))
        dynamic = [isinstance(size, str) for size in sizes]
        return self.define(shape, dynamic, f"tensor.empty({given}) : RESULT")

    def generic(self, inputs, init, maps, body, loop_count, reductions=()):
        loops = _listed(_loops(range(loop_count)))
        affine = _listed(f"affine_map<({loops}) -> ({_listed(each)})>" for each in maps)
        kinds = _listed(
            '"reduction"' if n in reductions else '"parallel"' for n in range(loop_count)
        )
        ins = f"ins({_listed(x.name for x in inputs)} : {_listed(x.type for x in inputs)})"
        arguments = _listed(f"%{name}: f32" for name in [*"ab"[: len(inputs)], "out"])
        return self.define(
            init.shape,
            init.dynamic,
            f"linalg.generic {{indexing_maps = [{affine}], iterator_types = [{kinds}]}} "
            f"{ins if inputs else ''} outs({init.name} : RESULT) {{\n  ^bb0({arguments}):\n    "
            + "\n    ".join(body)
            + "\n  } -> RESULT",
        )

    def zeros(self, dims):
        body = ["%z = arith.constant 0.0 : f32", "linalg.yield %z : f32"]
        return self.generic([], self.empty(dims), [_loops(range(len(dims)))], body, len(dims))

    def step_transpose(self, x):
        order = self.random.sample(range(x.rank), x.rank)
        init = self.empty([(x, axis) for axis in order])
        maps = [_loops(range(x.rank)), _loops(order)]
        return self.generic([x], init, maps, ["linalg.yield %a : f32"], x.rank)

    def step_broadcast(self, x):
        new = self.random.randint(0, x.rank)
        dims = [(x, axis) for axis in range(x.rank)]
        dims.insert(new, self.random.randint(1, 3))
        maps = [_loops(n for n in range(len(dims)) if n != new), _loops(range(len(dims)))]
        return self.generic([x], self.empty(dims), maps, ["linalg.yield %a : f32"], len(dims))

    def step_add(self, x):
        axes = [axis for axis in range(x.rank) if self.random.random() < 0.8]
        other = self.partner([x.shape[axis] for axis in axes])
        every = _loops(range(x.rank))
        init = self.random.choice([x, self.empty([(x, axis) for axis in range(x.rank)])])
        body = ["%s = arith.subf %a, %b : f32", "linalg.yield %s : f32"]
        return self.generic([x, other], init, [every, _loops(axes), every], body, x.rank)

    def step_add_index(self, x):
        if not x.rank:
            return None
        body = [
            f"%i = linalg.index {self.random.randrange(x.rank)} : index",
            "%n = arith.index_cast %i : index to i64",
            "%f = arith.sitofp %n : i64 to f32",
            "%s = arith.addf %out, %f : f32",
            "linalg.yield %s : f32",
        ]
        return self.generic([], x, [_loops(range(x.rank))], body, x.rank)

    def step_gather(self, x):
        """Reads each dimension forwards, backwards, or as a dynamic broadcast does."""
        body = []
        for axis in range(x.rank):
            size = self.size(x, axis)
            size = size if isinstance(size, str) else self.index(size)
            zero, one = self.index(0), self.index(1)
            body.append(f"%i{axis} = linalg.index {axis} : index")
            body += self.random.choice(
                [
                    [f"%j{axis} = arith.addi %i{axis}, {zero} : index"],
                    [
                        f"%l{axis} = arith.subi {size}, {one} : index",
                        f"%j{axis} = arith.subi %l{axis}, %i{axis} : index",
                    ],
                    [
                        f"%c{axis} = arith.cmpi eq, {size}, {one} : index",
                        f"%j{axis} = arith.select %c{axis}, {zero}, %i{axis} : index",
                    ],
                ]
            )
        indices = _listed(f"%j{axis}" for axis in range(x.rank))
        body += [f"%e = tensor.extract {x.name}[{indices}] : {x.type}", "linalg.yield %e : f32"]
        init = self.empty([(x, axis) for axis in range(x.rank)])
        return self.generic([], init, [_loops(range(x.rank))], body, x.rank)

    def step_reduce(self, x):
        summed = [axis for axis in range(x.rank) if self.random.random() < 0.3]
        kept = [axis for axis in range(x.rank) if axis not in summed]
        init = self.zeros([(x, axis) for axis in kept])
        body = ["%s = arith.addf %a, %out : f32", "linalg.yield %s : f32"]
        return self.generic([x], init, [_loops(range(x.rank)), _loops(kept)], body, x.rank, summed)

    def contract(self, x, weights, init, maps, loop_count, reductions):
        body = ["%p = arith.mulf %a, %b : f32", "%s = arith.addf %out, %p : f32"]
        body.append("linalg.yield %s : f32")
        return self.generic([x, weights], init, maps, body, loop_count, reductions)

    def step_matmul(self, x):
        if not x.rank:
            return None
        last, columns = x.rank - 1, self.random.choice([1, 4, 6, 7])
        init = self.zeros([*((x, axis) for axis in range(last)), columns])
        maps = [range(x.rank), [last, x.rank], [*range(last), x.rank]]
        weights = self.partner([x.shape[last], columns])
        return self.contract(x, weights, init, map(_loops, maps), x.rank + 1, [last])

    def step_window(self, x):
        if not x.rank or x.shape[-1] < 2:
            return None
        rank, width = x.rank, self.random.randint(1, 2)
        init = self.zeros([*((x, axis) for axis in range(rank - 1)), x.shape[-1] - width + 1])
        window = [*_loops(range(rank - 1)), f"d{rank - 1} + d{rank}"]
        maps = [window, _loops([rank]), _loops(range(rank))]
        return self.contract(x, self.partner([width]), init, maps, rank + 1, [rank])

    def step_collapse(self, x):
        groups = []
        for axis in range(x.rank):
            if groups and self.random.random() < 0.5:
                groups[-1].append(axis)
            else:
                groups.append([axis])
        if len(groups) == x.rank:
            return None
        return self.define(
            [prod(x.shape[axis] for axis in group) for group in groups],
            [any(x.dynamic[axis] for axis in group) for group in groups],
            f"tensor.collapse_shape {x.name} {groups} : {x.type} into RESULT",
        )

    def step_expand(self, x):
        if not x.rank:
            return None
        axis = self.random.randrange(x.rank)
        factor = self.random.choice([n for n in (1, 2, 3, 4, 6) if x.shape[axis] % n == 0])
        dims = [(self.size(x, n), x.shape[n]) for n in range(x.rank)]
        size, rest = dims[axis][0], x.shape[axis] // factor
        parts = [(self.arithmetic("divsi", size, factor) if x.dynamic[axis] else rest, rest)]
        dims[axis : axis + 1] = self.random.sample([*parts, (factor, factor)], 2)
        groups = [[n + (n > axis)] + [n + 1] * (n == axis) for n in range(x.rank)]
        sizes, shape = zip(*dims, strict=True)
        return self.define(
            shape,
            [isinstance(size, str) for size in sizes],
            f"tensor.expand_shape {x.name} {groups} output_shape [{_listed(sizes)}] "
            f": {x.type} into RESULT",
        )

    def step_reshape(self, x):
        """To the sizes of a tensor of equal volume, in any order."""
        others = [value for value in self.values if prod(value.shape) == prod(x.shape)]
        like = self.random.choice([x, *others] if prod(x.shape) else [x])
        if not like.rank:
            return None
        order = self.random.sample(range(like.rank), like.rank)
        sizes = [self.size(like, axis) for axis in order]
        names = _listed(size if isinstance(size, str) else self.index(size) for size in sizes)
        listed = f"tensor<{like.rank}xindex>"
        shape = self.emit(f"tensor.from_elements {names} : {listed}")
        return self.define(
            [like.shape[axis] for axis in order],
            [like.dynamic[axis] for axis in order],
            f"tensor.reshape {x.name}({shape}) : ({x.type}, {listed}) -> RESULT",
        )

    def step_cast(self, x):
        dynamic = [self.chance_dynamic() for _ in x.shape]
        return self.define(x.shape, dynamic, f"tensor.cast {x.name} : {x.type} to RESULT")

    def run_time(self, number):
        """The number, perhaps computed in a way that hides it until run time."""
        dims = [(x, n) for x in self.values for n in range(x.rank) if x.dynamic[n]]
        if not dims or not self.chance_dynamic():
            return number
        value, axis = self.random.choice(dims)
        return self.arithmetic("addi", self.size(value, axis), number - value.shape[axis])

    def pick_slice(self, x):
        """The brackets of a random slice, and the sizes of the part."""
        entries, shape = [], []
        for axis, length in enumerate(x.shape):
            if not length or self.random.random() < 0.5:
                entries.append((0, self.size(x, axis), 1))
                shape.append(length)
                continue
            offset, stride = self.random.randrange(length), self.random.choice([1, 1, 2, 3])
            shape.append(self.random.randint(1, len(range(offset, length, stride))))
            entries.append(tuple(map(self.run_time, (offset, shape[-1], stride))))
        brackets = " ".join(f"[{_listed(entry[n] for entry in entries)}]" for n in range(3))
        return brackets, shape, [isinstance(entry[1], str) for entry in entries]

    def step_slice(self, x):
        brackets, shape, dynamic = self.pick_slice(x)
        kept = [
            n for n in range(x.rank) if shape[n] != 1 or dynamic[n] or self.random.random() < 0.5
        ]
        return self.define(
            [shape[n] for n in kept],
            [dynamic[n] for n in kept],
            f"tensor.extract_slice {x.name}{brackets} : {x.type} to RESULT",
        )

    def step_insert(self, x):
        brackets, shape, dynamic = self.pick_slice(x)
        part = self.partner(shape)
        part = self.define(shape, dynamic, f"tensor.cast {part.name} : {part.type} to RESULT")
        text = f"tensor.insert_slice {part.name} into {x.name}{brackets} : {part.type} into RESULT"
        return self.define(x.shape, x.dynamic, text)

    def step_concat(self, x):
        if not x.rank:
            return None
        axis, shape = self.random.randrange(x.rank), list(x.shape)
        shape[axis] = self.random.choice([0, 1, 2, shape[axis], shape[axis]])
        parts = self.random.sample([x, self.partner(shape)], 2)
        shape[axis] += x.shape[axis]
        dynamic = [(any if n == axis else all)(p.dynamic[n] for p in parts) for n in range(x.rank)]
        names, types = _listed(p.name for p in parts), _listed(p.type for p in parts)
        return self.define(
            shape, dynamic, f"tensor.concat dim({axis}) {names} : ({types}) -> RESULT"
        )

    def step_pad(self, x):
        if not x.rank:
            return None
        amounts = [self.random.choice([(0, 0), (0, 0), (1, 1), (0, 2)]) for _ in x.shape]
        given = [[self.run_time(n) if n else 0 for n in pair] for pair in amounts]
        low, high = (_listed(side) for side in zip(*given, strict=True))
        fill = self.emit("arith.constant 5.0 : f32")
        arguments = _listed(f"%p{axis}: index" for axis in range(x.rank))
        return self.define(
            [n + sum(pair) for n, pair in zip(x.shape, amounts, strict=True)],
            [
                d or any(isinstance(n, str) for n in p)
                for d, p in zip(x.dynamic, given, strict=True)
            ],
            f"tensor.pad {x.name} low[{low}] high[{high}] {{\n  ^bb0({arguments}):\n"
            f"    tensor.yield {fill} : f32\n  }} : {x.type} to RESULT",
        )

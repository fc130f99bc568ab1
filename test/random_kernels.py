"""Seeded single-op programs whose tensors are pinned to random layouts."""

import random

import ml_dtypes
import numpy as np

from layline.dialects.layout import Layout, describe

DTYPES = {"f32": np.float32, "f64": np.float64, "bf16": ml_dtypes.bfloat16, "i32": np.int32}
SIZES = (1, 2, 3, 5, 7, 8, 16, 19, 32, 48, 64, 70, 128)


class Kernel:
    """`text` is the function, and `inputs` arguments for it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = np.random.default_rng(seed)
        self.arguments, self.inputs, self.lines = [], [], []
        self.sizes, self.dynamic = [], set()
        kinds = [self.map, self.reduce, self.product, self.product, self.window]
        make = self.random.choice([*kinds, self.rows, self.attention])
        floats = make in (self.rows, self.attention)
        self.element = self.random.choice(["f32"] * 4 + ["f64", "bf16"] + ["i32"] * (not floats))
        self.suffix = "i" if self.element == "i32" else "f"
        value, result = make()
        value = self.pinned(value, result)
        body = "\n  ".join(self.lines)
        self.text = f"""func.func @main({", ".join(self.arguments)}) -> {result} {{
  {body}
  return {value} : {result}
}}"""

    def loops(self, low, high, may_vary=True):
        """New loops, whose sizes multiply to a modest number."""
        added = []
        for _ in range(self.random.randint(low, high)):
            room = 400_000 // max(1, int(np.prod(self.sizes)))
            size = self.random.choice([n for n in SIZES if n <= max(room, 2)])
            if may_vary and self.random.random() < 0.2:
                self.dynamic.add(len(self.sizes))
                size *= self.random.random() > 0.1
            added.append(len(self.sizes))
            self.sizes.append(size)
        return added

    def type(self, loops):
        dims = "".join("?x" if loop in self.dynamic else f"{self.sizes[loop]}x" for loop in loops)
        return f"tensor<{dims}{self.element}>"

    def shuffled(self, loops):
        return self.random.sample(loops, len(loops)) if self.random.random() < 0.6 else list(loops)

    def emit(self, text):
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def pinned(self, value, type):
        rank = type.count("x")
        if not rank or self.random.random() < 0.5:
            return value
        layout = Layout.ordered(self.shuffled(list(range(rank))))
        if self.random.random() < 0.5:
            layout = layout.blocked(self.random.randrange(rank), self.random.choice([3, 16, 64]))
        if self.random.random() < 0.2:
            layout = layout.padded([divmod(self.random.randrange(6), 2) for _ in range(rank)], 7)
        return self.emit(f"layout.pin {value} as #layout.tiled<{describe(layout)}> : {type}")

    def argument(self, loops):
        name, type = f"%a{len(self.inputs)}", self.type(loops)
        values = self.arrays.standard_normal([self.sizes[loop] for loop in loops])
        scale = 5 if self.element == "i32" else 1
        self.inputs.append(np.asarray(values * scale).astype(DTYPES[self.element]))
        self.arguments.append(f"{name}: {type}")
        return self.pinned(name, type), type

    def affine_map(self, indices, loops):
        results = ", ".join(i if isinstance(i, str) else f"d{loops.index(i)}" for i in indices)
        return f"affine_map<({', '.join(f'd{n}' for n in range(len(loops)))}) -> ({results})>"

    def generic(self, loops, reduced, operands, init, body):
        """Operands and init are `((value, type), indices)`. The body ends in %y."""
        every = [*operands, init]
        maps = ", ".join(self.affine_map(indices, loops) for _, indices in every)
        kinds = ", ".join('"reduction"' if loop in reduced else '"parallel"' for loop in loops)
        names, types = (", ".join(operand[n] for operand, _ in operands) for n in (0, 1))
        block = ", ".join(f"%x{n}: {self.element}" for n in range(len(every)))
        (value, type), _ = init
        ops = " ".join(f"{line} : {self.element}" for line in [*body, "linalg.yield %y"])
        return self.emit(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"ins({names} : {types}) outs({value} : {type}) {{ ^bb0({block}): {ops} }} -> {type}"
        ), type

    def operand(self, loops):
        return self.argument(order := self.shuffled(loops)), order

    def epilogue(self, result, loops):
        if self.random.random() < 0.4:
            return result
        side = self.operand([loop for loop in loops if self.random.random() < 0.6])
        body = [f"%y = arith.sub{self.suffix} %x0, %x1"]
        return self.generic(loops, [], [(result, loops), side], self.operand(loops), body)

    def map(self):
        loops = self.loops(0, 4)
        operands = [
            self.operand(loops),
            self.operand([n for n in loops if self.random.random() < 0.7]),
        ]
        body = [f"%p = arith.mul{self.suffix} %x0, %x1", f"%y = arith.add{self.suffix} %p, %x2"]
        return self.generic(loops, [], operands, self.operand(loops), body)

    def reduce(self):
        kept, reduced = self.loops(0, 2), self.loops(1, 2)
        name = self.random.choice(
            ["addi", "maxsi", "subi"] if self.suffix == "i" else ["addf", "maximumf"]
        )
        init, loops = self.operand(kept), self.shuffled(kept + reduced)
        result = self.generic(
            loops, reduced, [self.operand(loops)], init, [f"%y = arith.{name} %x1, %x0"]
        )
        return self.epilogue(result, init[1])

    def multiply_add(self, loops, reduced, operands):
        init = self.operand([loop for loop in loops if loop not in reduced])
        body = [f"%p = arith.mul{self.suffix} %x0, %x1", f"%y = arith.add{self.suffix} %x2, %p"]
        return self.epilogue(self.generic(loops, reduced, operands, init, body), init[1])

    def product(self):
        columns, depth, rows, batch = (self.loops(*n) for n in ((1, 2), (1, 2), (0, 2), (0, 1)))
        operands = [self.operand(batch + rows + depth), self.operand(batch + depth + columns)]
        return self.multiply_add(batch + rows + columns + depth, depth, operands)

    def window(self):
        taps = len(self.sizes)
        self.sizes.append(self.random.randint(1, 3))
        (filters,), (channels,), (positions,) = (
            self.loops(1, 1),
            self.loops(1, 1),
            self.loops(1, 1, False),
        )
        batch, stride = self.loops(0, 1), self.random.randint(1, 2)
        loops = [taps, filters, channels, positions, *batch]
        self.sizes.append((self.sizes[positions] - 1) * stride + self.sizes[taps])
        order = self.shuffled([*batch, len(self.sizes) - 1, channels])
        indices = [f"d3 * {stride} + d0" if loop not in loops else loop for loop in order]
        operands = [(self.argument(order), indices), self.operand([taps, channels, filters])]
        return self.multiply_add(loops, [taps, channels], operands)

    def rows(self):
        loops = self.loops(1, 3)
        value, type = self.argument(loops)
        axes = sorted(self.random.sample(loops, self.random.randint(1, len(loops))))
        combine = f"%c = arith.maximumf %a, %b : {self.element} nn.yield %c : {self.element}"
        op = self.random.choice(
            [
                f"nn.softmax {value} axes {axes}",
                f"nn.layer_norm {value} axes {axes} epsilon 1.0e-02",
                f"nn.rms_norm {value} axes {axes} epsilon 1.0e-02",
                f"nn.scan {value} axis {axes[0]} "
                f"{{ ^bb0(%a: {self.element}, %b: {self.element}): {combine} }}",
            ]
        )
        return self.epilogue((self.emit(f"{op} : {type} -> {type}"), type), loops)

    def attention(self):
        parts = ((1, 2), (1, 1), (1, 1, self.random.random() < 0.2), (0, 2), (0, 1))
        keys, depth, columns, rows, batch = (self.loops(*part) for part in parts)
        loops = list(range(len(self.sizes)))
        query, key, value, bias = (
            self.operand(each)
            for each in (
                batch + rows + depth,
                batch + keys + depth,
                batch + keys + columns,
                rows + keys,
            )
        )
        order = self.shuffled(batch + rows + columns)
        maps = [
            self.affine_map(each, loops) for each in (query[1], key[1], value[1], bias[1], order)
        ]
        names, types = (", ".join(x[0][n] for x in (query, key, value)) for n in (0, 1))
        score = "f64" if self.element == "f64" else "f32"
        widen = "%w = arith.extf %b : bf16 to f32" if self.element == "bf16" else ""
        added = f"{widen} %t = arith.addf %s, {'%w' if widen else '%b'} : {score}"
        return self.emit(
            f"nn.attention {names} extras({bias[0][0]} : {bias[0][1]}) maps [{', '.join(maps)}] "
            f"{{ ^bb0(%s: {score}, %b: {self.element}): {added} nn.yield %t : {score} }} "
            f": {types} -> {self.type(order)}"
        ), self.type(order)
